"""Builds a decoder from a checkpoint, one matrix at a time. Tensor names here are Llama's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tercet_engine.models.adapters import Adapter
from tercet_engine.models.architecture import EMBEDDING_BITS, Architecture
from tercet_engine.models.decoder import Decoder, DenseMLP, Layer, MoE, Projection
from tercet_engine.models.projections import Projections, WeightSource
from tercet_engine.models.shard import UNSHARDED, Shard
from tercet_engine.models.weights.safetensors import Weights
from tercet_engine.types.errors import LoadError
from tercet_kernels.interface import Backend


def load_decoder(
    arch: Architecture,
    weights: Weights,
    backend: Backend,
    context: int,
    bits: int | None = None,
    adapters: Sequence[Adapter] = (),
    shard: Shard = UNSHARDED,
) -> Decoder:
    """If `bits` is given, floating-point weights are quantized as they load."""
    builder = _Builder(arch, weights, backend, bits, adapters, shard)
    extra = builder.name(f"model.layers.{arch.layers}.")
    if name := next((name for name in weights if name.startswith(extra)), None):
        raise LoadError(f"the weights have {name}, but config.json has {arch.layers} layers")
    # Tied embeddings may be stored under either name.
    stored = f"{builder.name('model.embed_tokens')}.weight" in weights
    stored_as_head = arch.tied_embeddings and not stored
    embeddings = builder.table("lm_head" if stored_as_head else "model.embed_tokens", embeds=True)
    decoder = Decoder(
        architecture=arch,
        embeddings=embeddings.matrix,
        layers=[builder.layer(index) for index in range(arch.layers)],
        final_norm=builder.norm("model.norm"),
        head=embeddings if arch.tied_embeddings else builder.table("lm_head", embeds=False),
        rotations=backend.constant(arch.rotations(context)),
        has_adapters=bool(adapters),
        shard=shard,
    )
    for adapter in adapters:
        adapter.check_all_taken()
    return decoder


class _Builder:
    def __init__(
        self,
        arch: Architecture,
        weights: Weights,
        backend: Backend,
        bits: int | None,
        adapters: Sequence[Adapter],
        shard: Shard,
    ) -> None:
        self._arch = arch
        self._weights = weights
        self._backend = backend
        self._bits = bits
        self._shard = shard
        self._projections = Projections(weights, arch.quantization, adapters, backend, shard)

    def name(self, llama_name: str) -> str:
        return ".".join(self._arch.layout.renamed.get(part, part) for part in llama_name.split("."))

    def norm(self, name: str) -> Tensor:
        weight = self._weights.read(f"{self.name(name)}.weight", self._arch.hidden)
        return self._backend.constant(weight)

    def table(self, name: str, *, embeds: bool) -> Projection:
        arch = self._arch
        source = WeightSource(
            {self.name(name): arch.vocabulary},
            arch.hidden,
            self._own_rows(arch.vocabulary),
            zero_row=embeds and self._shard.size > 1,
        )
        return self._projections.projection(source, self._bits and EMBEDDING_BITS)

    def layer(self, index: int) -> Layer:
        arch, prefix = self._arch, f"model.layers.{index}"
        sparse = arch.experts and index in arch.experts.layers
        after_attention, after_mlp = (
            self.norm(f"{prefix}.post_{part}_layernorm") if arch.output_norms else None
            for part in ("self_attn", "mlp")
        )
        return Layer(
            attention_norm=self.norm(f"{prefix}.input_layernorm"),
            qkv=self._qkv(f"{prefix}.self_attn"),
            head_norms=self._head_norms(f"{prefix}.self_attn") if arch.head_norms else None,
            window=arch.windows[index],
            attention_output=self._attention_output(f"{prefix}.self_attn"),
            attention_output_norm=after_attention,
            mlp_norm=self.norm(f"{prefix}.post_attention_layernorm"),
            mlp=self._moe(f"{prefix}.mlp") if sparse else self._dense_mlp(f"{prefix}.mlp"),
            mlp_output_norm=after_mlp,
        )

    def _qkv(self, prefix: str) -> Projection:
        arch = self._arch
        queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
        modules = self._modules(prefix, qkv_proj=queries + 2 * keys)
        if arch.layout.qkv == "separate":
            modules = self._modules(prefix, q_proj=queries, k_proj=keys, v_proj=keys)
        heads = torch.arange(queries + 2 * keys).view(-1, arch.head_dim)
        if arch.layout.qkv == "by KV head":  # for each KV head: its queries, key and value
            groups = heads.unflatten(0, (arch.kv_heads, -1))
            heads = torch.cat([groups[:, :-2].flatten(0, 1), groups[:, -2], groups[:, -1]])
        kinds = heads.split([arch.heads, arch.kv_heads, arch.kv_heads])
        *rotated, values = (kind[self._shard.heads(len(kind))] for kind in kinds)
        rows = torch.cat([torch.cat(rotated)[:, arch.head_order()], values]).flatten()
        source = WeightSource(modules, arch.hidden, rows, biased=arch.qkv_bias)
        return self._projections.projection(source, self._bits)

    def _head_norms(self, prefix: str) -> Tensor:
        arch = self._arch
        modules = self._modules(prefix, q_norm=arch.heads, k_norm=arch.kv_heads)
        weights = [
            self._weights.read(f"{module}.weight", arch.head_dim).expand(heads, -1)
            for module, heads in modules.items()
        ]
        ours = torch.cat([heads[self._shard.heads(len(heads))] for heads in weights])
        return self._backend.constant(ours[:, arch.head_order()])

    def _attention_output(self, prefix: str) -> Projection:
        arch, ranks = self._arch, self._shard.size
        modules, inputs = self._modules(prefix, o_proj=arch.hidden), arch.heads * arch.head_dim
        source = WeightSource(
            modules, inputs, split=[inputs // ranks] * ranks, biased=arch.output_bias
        )
        return self._projections.projection(source, self._bits)

    def _dense_mlp(self, prefix: str) -> DenseMLP:
        sources = self._mlp_sources(prefix, self._arch.intermediate, biased=self._arch.mlp_bias)
        return DenseMLP(*(self._projections.projection(source, self._bits) for source in sources))

    def _moe(self, prefix: str) -> MoE:
        experts = self._arch.experts
        assert experts is not None
        mlps = [
            self._mlp_sources(f"{prefix}.experts.{index}", experts.intermediate, biased=False)
            for index in range(experts.total)
        ]
        gate_up, down = (
            self._projections.stack(sources, self._bits) for sources in zip(*mlps, strict=True)
        )
        # The router is never quantized: it is small, and errors would change the chosen experts.
        source = WeightSource(self._modules(prefix, gate=experts.total), self._arch.hidden)
        router = self._projections.projection(source, None)
        return MoE(router, gate_up, down, experts.top_k, experts.normalize)

    def _mlp_sources(
        self, prefix: str, intermediate: int, *, biased: bool
    ) -> tuple[WeightSource, WeightSource]:
        hidden, gates = self._arch.hidden, self._own_rows(intermediate)
        gate_up = self._modules(prefix, gate_proj=intermediate, up_proj=intermediate)
        if self._arch.layout.gate_up == "fused":
            gate_up = self._modules(prefix, gate_up_proj=2 * intermediate)
        down = self._modules(prefix, down_proj=hidden)
        return (
            WeightSource(gate_up, hidden, torch.cat([gates, intermediate + gates]), biased=biased),
            WeightSource(down, intermediate, split=self._shard.widths(intermediate), biased=biased),
        )

    def _own_rows(self, total: int) -> Tensor:
        return torch.arange(total)[self._shard.own_slice(self._shard.widths(total))]

    def _modules(self, prefix: str, **outputs: int) -> dict[str, int]:
        return {self.name(f"{prefix}.{name}"): size for name, size in outputs.items()}
