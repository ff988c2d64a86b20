"""Builds a decoder from a checkpoint, a matrix at a time. Tensors go by their names in Llama."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tercet_engine.errors import LoadError
from tercet_engine.models.adapters import Adapter
from tercet_engine.models.architecture import TABLE_BITS, Architecture
from tercet_engine.models.decoder import Decoder, Dense, Layer, Mixture, Projection
from tercet_engine.models.projections import Modules, Projections
from tercet_engine.models.weights import Weights
from tercet_kernels.interface import Backend


def load_decoder(
    shape: Architecture,
    weights: Weights,
    backend: Backend,
    context: int,
    bits: int | None = None,
    adapters: Sequence[Adapter] = (),
) -> Decoder:
    """Weights that are floats are rounded to `bits`, if that is given."""
    builder = _Builder(shape, weights, backend, bits, adapters)
    extra = builder.name(f"model.layers.{shape.layers}.")
    for name in filter(lambda name: name.startswith(extra), weights):
        raise LoadError(f"the weights have {name}, but config.json has {shape.layers} layers")
    # A tied table is stored once, under either name.
    stored = f"{builder.name('model.embed_tokens')}.weight" in weights
    only_head = shape.tied_embeddings and not stored
    embeddings = builder.table("lm_head" if only_head else "model.embed_tokens")
    decoder = Decoder(
        architecture=shape,
        embeddings=embeddings.matrix,
        layers=[builder.layer(index) for index in range(shape.layers)],
        final_norm=builder.norm("model.norm"),
        head=embeddings if shape.tied_embeddings else builder.table("lm_head"),
        rotations=backend.constant(shape.rotations(context)),
        has_adapters=bool(adapters),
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
    ) -> None:
        self._shape = shape
        self._weights = weights
        self._backend = backend
        self._bits = bits
        self._projections = Projections(weights, shape.packing, adapters, backend)

    def name(self, in_llama: str) -> str:
        return ".".join(self._shape.layout.renamed.get(part, part) for part in in_llama.split("."))

    def norm(self, name: str) -> Tensor:
        weight = self._weights.read(f"{self.name(name)}.weight", self._shape.hidden)
        return self._backend.constant(weight)

    def table(self, name: str) -> Projection:
        shape, bits = self._shape, self._bits and TABLE_BITS
        return self._projections.projection({self.name(name): shape.vocabulary}, shape.hidden, bits)

    def layer(self, index: int) -> Layer:
        shape, prefix = self._shape, f"model.layers.{index}"
        sparse = shape.experts and index in shape.experts.layers
        output = self._modules(f"{prefix}.self_attn", o_proj=shape.hidden)
        after_attention, after_mlp = (
            self.norm(f"{prefix}.post_{part}_layernorm") if shape.output_norms else None
            for part in ("self_attn", "mlp")
        )
        return Layer(
            attention_norm=self.norm(f"{prefix}.input_layernorm"),
            qkv=self._qkv(f"{prefix}.self_attn"),
            head_norms=self._head_norms(f"{prefix}.self_attn") if shape.head_norms else None,
            window=shape.windows[index],
            attention_output=self._projections.projection(
                output, shape.heads * shape.head_dim, self._bits, biased=shape.output_bias
            ),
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
        stored = torch.arange(queries + 2 * keys)
        heads = stored.view(-1, shape.head_dim)
        if shape.layout.qkv == "by key head":  # its query heads, then itself, then its value head
            groups = heads.unflatten(0, (shape.kv_heads, -1))
            heads = torch.cat([groups[:, :-2].flatten(0, 1), groups[:, -2], groups[:, -1]])
        rotated, values = heads[: -shape.kv_heads], heads[-shape.kv_heads :]
        rows = torch.cat([rotated[:, shape.head_order()], values]).flatten()
        return self._projections.projection(
            modules,
            shape.hidden,
            self._bits,
            biased=shape.qkv_bias,
            rows=None if rows.equal(stored) else rows,
        )

    def _head_norms(self, prefix: str) -> Tensor:
        shape = self._shape
        weights = [
            self._weights.read(f"{module}.weight", shape.head_dim).expand(heads, -1)
            for module, heads in self._modules(
                prefix, q_norm=shape.heads, k_norm=shape.kv_heads
            ).items()
        ]
        return self._backend.constant(torch.cat(weights)[:, shape.head_order()])

    def _dense(self, prefix: str) -> Dense:
        shape, project = self._shape, self._projections.projection
        gate_up = self._gate_up(prefix, shape.intermediate)
        down = self._modules(prefix, down_proj=shape.hidden)
        return Dense(
            project(gate_up, shape.hidden, self._bits, biased=shape.mlp_bias),
            project(down, shape.intermediate, self._bits, biased=shape.mlp_bias),
        )

    def _mixture(self, prefix: str) -> Mixture:
        hidden, experts, stack = self._shape.hidden, self._shape.experts, self._projections.stack
        assert experts is not None
        names = [f"{prefix}.experts.{index}" for index in range(experts.total)]
        gate_up = [self._gate_up(name, experts.intermediate) for name in names]
        down = [self._modules(name, down_proj=hidden) for name in names]
        return Mixture(
            # It is small, and a rounded score would choose other experts.
            self._projections.projection(self._modules(prefix, gate=experts.total), hidden, None),
            stack(gate_up, hidden, self._bits),
            stack(down, experts.intermediate, self._bits),
            experts.chosen,
            experts.normalize,
        )

    def _gate_up(self, prefix: str, inner: int) -> Modules:
        if self._shape.layout.gate_up == "stacked":
            return self._modules(prefix, gate_up_proj=2 * inner)
        return self._modules(prefix, gate_proj=inner, up_proj=inner)

    def _modules(self, prefix: str, **outputs: int) -> Modules:
        return {self.name(f"{prefix}.{name}"): size for name, size in outputs.items()}
