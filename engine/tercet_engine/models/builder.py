"""Builds a decoder from a checkpoint, a matrix at a time. Tensors go by their names in Llama."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tercet_engine.models.adapters import Adapter
from tercet_engine.models.architecture import TABLE_BITS, Architecture
from tercet_engine.models.decoder import Decoder, Dense, Layer, Mixture, Projection
from tercet_engine.models.projections import Projections, WeightSource
from tercet_engine.models.shard import UNSHARDED, Shard
from tercet_engine.models.weights.safetensors import Weights
from tercet_engine.types.errors import LoadError
from tercet_kernels.interface import Backend


def load_decoder(
    shape: Architecture,
    weights: Weights,
    backend: Backend,
    context: int,
    bits: int | None = None,
    adapters: Sequence[Adapter] = (),
    shard: Shard = UNSHARDED,
) -> Decoder:
    """Weights that are floats are rounded to `bits`, if that is given."""
    builder = _Builder(shape, weights, backend, bits, adapters, shard)
    extra = builder.name(f"model.layers.{shape.layers}.")
    for name in filter(lambda name: name.startswith(extra), weights):
        raise LoadError(f"the weights have {name}, but config.json has {shape.layers} layers")
    # A tied table is stored once, under either name.
    stored = f"{builder.name('model.embed_tokens')}.weight" in weights
    only_head = shape.tied_embeddings and not stored
    embeddings = builder.table("lm_head" if only_head else "model.embed_tokens", embeds=True)
    decoder = Decoder(
        architecture=shape,
        embeddings=embeddings.matrix,
        layers=[builder.layer(index) for index in range(shape.layers)],
        final_norm=builder.norm("model.norm"),
        head=embeddings if shape.tied_embeddings else builder.table("lm_head", embeds=False),
        rotations=backend.constant(shape.rotations(context)),
        has_adapters=bool(adapters),
        shard=shard,
    )
    for adapter in adapters:
        adapter.check_all_taken()
    return decoder


class _Builder:
    def __init__(
        self,
        shape: Architecture,
        weights: Weights,
        backend: Backend,
        bits: int | None,
        adapters: Sequence[Adapter],
        shard: Shard,
    ) -> None:
        self._shape = shape
        self._weights = weights
        self._backend = backend
        self._bits = bits
        self._shard = shard
        self._projections = Projections(weights, shape.packing, adapters, backend, shard)

    def name(self, in_llama: str) -> str:
        return ".".join(self._shape.layout.renamed.get(part, part) for part in in_llama.split("."))

    def norm(self, name: str) -> Tensor:
        weight = self._weights.read(f"{self.name(name)}.weight", self._shape.hidden)
        return self._backend.constant(weight)

    def table(self, name: str, *, embeds: bool) -> Projection:
        shape = self._shape
        source = WeightSource(
            {self.name(name): shape.vocabulary},
            shape.hidden,
            self._our_rows(shape.vocabulary),
            blank_row=embeds and self._shard.size > 1,  # for the tokens of other ranks
        )
        return self._projections.projection(source, self._bits and TABLE_BITS)

    def layer(self, index: int) -> Layer:
        shape, prefix = self._shape, f"model.layers.{index}"
        sparse = shape.experts and index in shape.experts.layers
        after_attention, after_mlp = (
            self.norm(f"{prefix}.post_{part}_layernorm") if shape.output_norms else None
            for part in ("self_attn", "mlp")
        )
        return Layer(
            attention_norm=self.norm(f"{prefix}.input_layernorm"),
            qkv=self._qkv(f"{prefix}.self_attn"),
            head_norms=self._head_norms(f"{prefix}.self_attn") if shape.head_norms else None,
            window=shape.windows[index],
            attention_output=self._attention_output(f"{prefix}.self_attn"),
            attention_output_norm=after_attention,
            mlp_norm=self.norm(f"{prefix}.post_attention_layernorm"),
            mlp=self._mixture(f"{prefix}.mlp") if sparse else self._dense(f"{prefix}.mlp"),
            mlp_output_norm=after_mlp,
        )

    def _qkv(self, prefix: str) -> Projection:
        shape = self._shape
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        modules = self._modules(prefix, qkv_proj=queries + 2 * keys)
        if shape.layout.qkv == "apart":
            modules = self._modules(prefix, q_proj=queries, k_proj=keys, v_proj=keys)
        heads = torch.arange(queries + 2 * keys).view(-1, shape.head_dim)
        if shape.layout.qkv == "by key head":  # its query heads, then itself, then its value head
            groups = heads.unflatten(0, (shape.kv_heads, -1))
            heads = torch.cat([groups[:, :-2].flatten(0, 1), groups[:, -2], groups[:, -1]])
        kinds = heads.split([shape.heads, shape.kv_heads, shape.kv_heads])
        *rotated, values = (kind[self._shard.heads(len(kind))] for kind in kinds)
        rows = torch.cat([torch.cat(rotated)[:, shape.head_order()], values]).flatten()
        source = WeightSource(modules, shape.hidden, rows, biased=shape.qkv_bias)
        return self._projections.projection(source, self._bits)

    def _head_norms(self, prefix: str) -> Tensor:
        shape = self._shape
        modules = self._modules(prefix, q_norm=shape.heads, k_norm=shape.kv_heads)
        weights = [
            self._weights.read(f"{module}.weight", shape.head_dim).expand(heads, -1)
            for module, heads in modules.items()
        ]
        ours = torch.cat([heads[self._shard.heads(len(heads))] for heads in weights])
        return self._backend.constant(ours[:, shape.head_order()])

    def _attention_output(self, prefix: str) -> Projection:
        shape, ranks = self._shape, self._shard.size
        modules, inputs = self._modules(prefix, o_proj=shape.hidden), shape.heads * shape.head_dim
        source = WeightSource(
            modules, inputs, split=[inputs // ranks] * ranks, biased=shape.output_bias
        )
        return self._projections.projection(source, self._bits)

    def _dense(self, prefix: str) -> Dense:
        sources = self._network(prefix, self._shape.intermediate, biased=self._shape.mlp_bias)
        return Dense(*(self._projections.projection(source, self._bits) for source in sources))

    def _mixture(self, prefix: str) -> Mixture:
        experts = self._shape.experts
        assert experts is not None
        networks = [
            self._network(f"{prefix}.experts.{index}", experts.intermediate, biased=False)
            for index in range(experts.total)
        ]
        gate_up, down = (
            self._projections.stack(sources, self._bits) for sources in zip(*networks, strict=True)
        )
        # It is small, and a rounded score would choose other experts.
        router = WeightSource(self._modules(prefix, gate=experts.total), self._shape.hidden)
        return Mixture(
            self._projections.projection(router, None),
            gate_up,
            down,
            experts.chosen,
            experts.normalize,
        )

    def _network(
        self, prefix: str, inner: int, *, biased: bool
    ) -> tuple[WeightSource, WeightSource]:
        hidden, gates = self._shape.hidden, self._our_rows(inner)
        gate_up = self._modules(prefix, gate_proj=inner, up_proj=inner)
        if self._shape.layout.gate_up == "stacked":
            gate_up = self._modules(prefix, gate_up_proj=2 * inner)
        down = self._modules(prefix, down_proj=hidden)
        return (
            WeightSource(gate_up, hidden, torch.cat([gates, inner + gates]), biased=biased),
            WeightSource(down, inner, split=self._shard.widths(inner), biased=biased),
        )

    def _our_rows(self, total: int) -> Tensor:
        return torch.arange(total)[self._shard.among(self._shard.widths(total))]

    def _modules(self, prefix: str, **outputs: int) -> dict[str, int]:
        return {self.name(f"{prefix}.{name}"): size for name, size in outputs.items()}
