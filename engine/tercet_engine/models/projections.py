"""Loads a checkpoint's matrices into a backend: fused, sharded, quantized, and with their LoRA."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor
from torch.nn import functional

from tercet_engine.checkpoints.adapters import Adapter
from tercet_engine.checkpoints.weights.fused_experts import FusedExpert
from tercet_engine.checkpoints.weights.matrices import read_matrix
from tercet_engine.checkpoints.weights.quantization import QuantizationConfig
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.models.shard import UNSHARDED, Shard
from tercet_engine.models.step import Forward, Rows, Step
from tercet_engine.types.errors import LoadError
from tercet_kernels.interface import CHUNK_ROWS, Backend, Matrix, Stack, Weight
from tercet_kernels.quantized import Quantized, joined, layout_of, rows_of
from tercet_kernels.quantizer import quantize

logger = logging.getLogger(__name__)


class WeightSource(NamedTuple):
    """Where in a checkpoint one of our matrices comes from."""

    modules: Mapping[str, int]
    """The modules that are fused into one matmul, each with its number of outputs."""
    inputs: int
    rows: Tensor | None = None
    """Which fused outputs to take, or None for all. They are reordered only within a module."""
    split: Sequence[int] | None = None
    """Each rank's number of inputs, if the matrix is row-parallel."""
    biased: bool = False
    min_bits: int = 4
    """`--quantize` keeps at least this many bits. 16 leaves the matrix as it is."""
    expert: FusedExpert | None = None
    """Its place, if the module is one tensor for all the experts."""
    is_table: bool = False
    """Whether it has a row for each token."""
    screened: bool = False
    """Whether it is an LM head that is worth a screen."""

    def own_shape(self, shard: Shard) -> tuple[int, int]:
        outputs = sum(self.modules.values()) if self.rows is None else len(self.rows)
        return outputs, self.split[shard.rank] if self.split else self.inputs


class Matmul(NamedTuple):
    matrix: Matrix
    order: Tensor | None = None
    """The permutation of the inputs that GPTQ's `desc_act`, or a GGUF file, needs."""


@dataclass(frozen=True)
class Projection:
    matmuls: Sequence[Matmul]
    """Just one, unless the fused modules are quantized differently."""
    lora: tuple[Stack, Stack] | None = None  # every adapter's A, and every adapter's B
    gather: tuple[Shard, Sequence[int]] | None = None
    """Each rank's input width, if an `order` spans the ranks and so needs an all-gather first."""
    table: Matrix = None
    """For `embed`, if it has a row for each token."""

    def __call__(self, step: Step, x: Rows) -> Rows:
        ops = step.ops
        inputs = self.gather[0].all_gather(ops, x, self.gather[1]) if self.gather else x
        parts = [
            ops.linear(inputs if order is None else ops.columns(inputs, order), matrix)
            for matrix, order in self.matmuls
        ]
        y = ops.concat(parts) if len(parts) > 1 else parts[0]
        return y if self.lora is None else ops.add_adapted(y, x, step.adapters, *self.lora)


class WeightLoader(Protocol):
    """What a `Builder` calls, with whole names: a `CheckpointLoader`, or a dry run's counter."""

    def has(self, name: str) -> bool: ...

    def ignore(self, module: str) -> None: ...

    def tensor(self, name: str, shape: Sequence[int], *, integers: bool) -> Tensor: ...

    def largest(self, name: str) -> float:
        """Of a tensor's values, whatever its shape."""

    def constant(self, values: Tensor) -> Tensor: ...

    def activations(self, values: Tensor) -> Tensor: ...

    def projection(self, source: WeightSource) -> Projection: ...

    def stack(self, sources: Sequence[WeightSource]) -> Stack: ...

    def by_head(self, sources: Sequence[WeightSource], *, transposed: bool) -> Forward: ...


class MatrixCache:
    """Gives the matrices of an earlier load, in the same order. This one has none."""

    is_warm = False

    def get(self, make: Callable[[], Sequence[Matmul]]) -> Sequence[Matmul]:
        return make()

    def get_stack(self, make: Callable[[], Stack]) -> Stack:
        return make()


@dataclass(frozen=True, kw_only=True)
class CheckpointLoader:
    weights: Weights
    names: Mapping[str, str]
    """The checkpoint's names for parts of ours."""
    backend: Backend
    quantization: QuantizationConfig | None = None
    bits: int | None = None
    """If it is given, floating-point weights are quantized as they load."""
    adapters: Sequence[Adapter] = ()
    shard: Shard = UNSHARDED
    cache: MatrixCache = field(default_factory=MatrixCache)

    def stored_name(self, name: str) -> str:
        return ".".join(self.names.get(part, part) for part in name.split("."))

    def has(self, name: str) -> bool:
        return self.stored_name(name) in self.weights

    def ignore(self, module: str) -> None:
        self.weights.ignore(f"{self.stored_name(module)}.")

    def tensor(self, name: str, shape: Sequence[int], *, integers: bool = False) -> Tensor:
        dtype = torch.int64 if integers else None
        return self.weights.read(self.stored_name(name), *shape, dtype=dtype)

    def largest(self, name: str) -> float:
        return float(self.weights.get(self.stored_name(name)).float().max())

    def constant(self, values: Tensor) -> Tensor:
        return self.backend.constant(values)

    def activations(self, values: Tensor) -> Tensor:
        return values.to(self.backend.device, self.backend.dtype)

    def floats(self, source: WeightSource) -> Tensor:
        """One module's weight, dequantized."""
        return _floats(next(self._read_modules(source))[0])

    def projection(self, source: WeightSource) -> Projection:
        matmuls = self.cache.get(lambda: [*self._matmuls(source)])
        is_permuted = matmuls[0].order is not None
        gather = (self.shard, source.split) if source.split and is_permuted else None
        lora, table = self._stacked_lora(self._lora(source)), matmuls[0].matrix
        if source.screened:
            # It is made even for an adapted head, as the disk cache is the same for all adapters.
            head = self.backend.lm_head(table, self.cache.get_stack)
            matmuls = matmuls if lora else [matmuls[0]._replace(matrix=head)]
        return Projection(matmuls, lora, gather, table)

    def stack(self, sources: Sequence[WeightSource]) -> Stack:
        layouts = set()

        def read(source: WeightSource) -> Weight:
            weights, orders = zip(*self._read(source), strict=True)
            if any(order is not None for order in orders):
                raise LoadError("GPTQ's desc_act is not supported for a mixture of experts")
            names, weight = ", ".join(source.modules), weights[0]
            if len(weights) > 1:
                if source is sources[0]:
                    logger.warning("%s differ in format, so these experts become int8", names)
                weight = quantize(torch.cat([*map(_floats, weights)]), 8, self.backend.device)
            layouts.add(layout_of(weight))
            if len(layouts) > 1:
                raise LoadError(f"{names}: a layer's experts must all be quantized alike")
            return cast(Weight, weight)

        def make() -> Stack:
            biases = [bias for bias in map(self._bias, sources) if bias is not None]
            return self.backend.stack(map(read, sources), torch.stack(biases) if biases else None)

        return self.cache.get_stack(make)

    def by_head(self, sources: Sequence[WeightSource], *, transposed: bool) -> Forward:
        def read(source: WeightSource) -> Weight:
            ((weight, order),) = self._read_modules(source)
            weight = weight if order is None else _floats(weight)[:, order.argsort()]
            return self._quantized(_floats(weight).T if transposed else weight, source)

        def read_lora(source: WeightSource) -> tuple[Stack, Stack] | None:
            pairs = self._lora(source)
            return self._stacked_lora([(b.T, a.T) for a, b in pairs] if transposed else pairs)

        matrices = self.cache.get_stack(lambda: self.backend.stack(map(read, sources)))
        loras = [lora for lora in map(read_lora, sources) if lora]
        outputs, inputs = sources[0].own_shape(self.shard)[:: -1 if transposed else 1]

        def forward(step: Step, x: Rows) -> Rows:
            ops, y = step.ops, step.ops.head_linear(x, matrices)
            if not loras:
                return y
            xs, ys = ops.split(x, *[inputs] * len(loras)), ops.split(y, *[outputs] * len(loras))
            heads = zip(ys, xs, loras, strict=True)
            return ops.concat([ops.add_adapted(y, x, step.adapters, *lora) for y, x, lora in heads])

        return forward

    def _matmuls(self, source: WeightSource) -> Iterator[Matmul]:
        if self.weights.reads_by_row and source.is_table:
            yield self._table(source)
            return
        bias = self._bias(source)
        for weight, order in self._read(source):
            own, bias = (None, None) if bias is None else bias.tensor_split([weight.shape[0]])
            order = None if order is None else self.backend.constant(order)
            yield Matmul(self.backend.matrix(weight, own), order)

    def _table(self, source: WeightSource) -> Matmul:
        """It may be most of the model, so it is never held whole beside the backend's copy."""
        outputs = source.own_shape(self.shard)[0]
        rows = torch.arange(outputs) if source.rows is None else source.rows
        chunks = (next(self._read(source._replace(rows=own)))[0] for own in rows.split(CHUNK_ROWS))
        return Matmul(self.backend.matrix_from_chunks(chunks, outputs))

    def _quantized(self, weight: Weight, source: WeightSource) -> Weight:
        """FP8 counts as floats, as the integer kernels are much faster."""
        is_rounded = isinstance(weight, Quantized) and weight.format != "fp8"
        if not self.bits or source.min_bits == 16 or is_rounded:
            return weight
        return quantize(_floats(weight), max(self.bits, source.min_bits), self.backend.device)

    def _read(self, source: WeightSource) -> Iterator[tuple[Weight, Tensor | None]]:
        """Each run of modules that can share a matmul, with the order of its inputs."""
        parts = ((self._quantized(w, source), order) for w, order in self._read_modules(source))

        def kind(part: tuple[Weight, Tensor | None]) -> object:
            return layout_of(part[0]), None if part[1] is None else part[1].tolist()

        for _, run in groupby(parts, kind):
            weights, orders = zip(*run, strict=True)
            yield joined(weights), orders[0]

    def _read_modules(self, source: WeightSource) -> Iterator[tuple[Weight, Tensor | None]]:
        stored = self.weights, self.quantization
        rows, columns = source.rows, self._columns(source)
        for module, outputs in source.modules.items():
            name, shape = self.stored_name(module), (outputs, source.inputs)
            own = None if rows is None else rows[rows < outputs]
            if source.expert:
                yield rows_of(source.expert.weight(*stored, name, shape, columns), own), None
            else:
                yield read_matrix(*stored, name, shape, own, columns)
            rows = None if rows is None else rows[rows >= outputs] - outputs

    def _bias(self, source: WeightSource) -> Tensor | None:
        if not source.biased:
            return None
        modules = [(self.stored_name(module), size) for module, size in source.modules.items()]
        if source.expert:
            parts = [source.expert.bias(self.weights, *module) for module in modules]
        else:
            parts = [self.weights.read(f"{module}.bias", size) for module, size in modules]
        # Row-parallel outputs are summed over the ranks, so only rank 0 adds their bias.
        return None if source.split and self.shard.rank else rows_of(torch.cat(parts), source.rows)

    def _columns(self, source: WeightSource) -> slice:
        return self.shard.own_slice(source.split) if source.split else slice(0, source.inputs)

    def _lora(self, source: WeightSource) -> list[tuple[Tensor, Tensor]]:
        """For each adapter, its modules fused into one A and one B."""
        fused, inputs = [], source.inputs
        for adapter in self.adapters:
            pairs = [
                adapter.take(self.stored_name(module), size, inputs)
                or (torch.empty(0, inputs), torch.empty(size, 0))
                for module, size in source.modules.items()
            ]
            down = torch.cat([down for down, _ in pairs])[:, self._columns(source)]
            up = rows_of(torch.block_diag(*(up for _, up in pairs)), source.rows)
            fused.append((down, up))
        return fused

    def _stacked_lora(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> tuple[Stack, Stack] | None:
        """They are zero-padded to the top LoRA rank."""
        if not (rank := max((len(down) for down, _ in pairs), default=0)):
            return None
        return (
            self.backend.stack(functional.pad(a, (0, 0, 0, rank - len(a))) for a, _ in pairs),
            self.backend.stack(functional.pad(b, (0, rank - b.shape[1])) for _, b in pairs),
        )


def _floats(weight: Weight) -> Tensor:
    return weight.values(torch.float32) if isinstance(weight, Quantized) else weight
