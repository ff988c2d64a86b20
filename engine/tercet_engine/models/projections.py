"""Loads a checkpoint's matrices into a backend: fused, sharded, quantized, and with their LoRA."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from tercet_engine.models.adapters import Adapter
from tercet_engine.models.shard import Shard
from tercet_engine.models.step import Forward, Rows, Step
from tercet_engine.models.weights.awq_gptq import read_awq_gptq
from tercet_engine.models.weights.compressed_tensors import read_compressed
from tercet_engine.models.weights.fp8 import FP8, read_fp8
from tercet_engine.models.weights.fused_experts import FusedExpert
from tercet_engine.models.weights.quantization import QuantizationConfig
from tercet_engine.models.weights.safetensors import Weights
from tercet_engine.types.errors import LoadError
from tercet_kernels.interface import Backend, Matrix, Stack, Weight
from tercet_kernels.quantized import Quantized, joined, quantize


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

    def own_shape(self, shard: Shard) -> tuple[int, int]:
        outputs = sum(self.modules.values()) if self.rows is None else len(self.rows)
        return outputs, self.split[shard.rank] if self.split else self.inputs


@dataclass(frozen=True)
class Projection:
    matrix: Matrix
    order: Tensor | None = None
    """The permutation of the inputs that GPTQ's `desc_act` needs, if any."""
    lora: tuple[Stack, Stack] | None = None  # every adapter's A, and every adapter's B
    gather: tuple[Shard, Sequence[int]] | None = None
    """Each rank's input width, if `order` spans the ranks and so needs an all-gather first."""

    def __call__(self, step: Step, x: Rows) -> Rows:
        ops = step.ops
        inputs = self.gather[0].all_gather(ops, x, self.gather[1]) if self.gather else x
        inputs = inputs if self.order is None else ops.columns(inputs, self.order)
        y = ops.linear(inputs, self.matrix)
        return y if self.lora is None else ops.add_adapted(y, x, step.adapters, *self.lora)


class WeightLoader(Protocol):
    """What a `Builder` calls, with whole names: a `CheckpointLoader`, or a dry run's counter."""

    def has(self, name: str) -> bool: ...

    def ignore(self, module: str) -> None: ...

    def tensor(self, name: str, shape: Sequence[int], *, integers: bool) -> Tensor: ...

    def constant(self, values: Tensor) -> Tensor: ...

    def activations(self, values: Tensor) -> Tensor: ...

    def projection(self, source: WeightSource) -> Projection: ...

    def stack(self, sources: Sequence[WeightSource]) -> Stack: ...

    def by_head(self, sources: Sequence[WeightSource], *, transposed: bool) -> Forward: ...


@dataclass(frozen=True, kw_only=True)
class CheckpointLoader:
    weights: Weights
    names: Mapping[str, str]
    """The checkpoint's names for parts of ours."""
    quantization: QuantizationConfig | None
    bits: int | None
    """If it is given, floating-point weights are quantized as they load."""
    adapters: Sequence[Adapter]
    backend: Backend
    shard: Shard

    def stored_name(self, name: str) -> str:
        return ".".join(self.names.get(part, part) for part in name.split("."))

    def has(self, name: str) -> bool:
        return self.stored_name(name) in self.weights

    def ignore(self, module: str) -> None:
        self.weights.ignore(f"{self.stored_name(module)}.")

    def tensor(self, name: str, shape: Sequence[int], *, integers: bool = False) -> Tensor:
        dtype = torch.int64 if integers else None
        return self.weights.read(self.stored_name(name), *shape, dtype=dtype)

    def constant(self, values: Tensor) -> Tensor:
        return self.backend.constant(values)

    def activations(self, values: Tensor) -> Tensor:
        return values.to(self.backend.device, self.backend.dtype)

    def projection(self, source: WeightSource) -> Projection:
        weight, order = self._read(source)
        return Projection(
            self.backend.matrix(self._quantized(weight, source), self._bias(source)),
            None if order is None else self.backend.constant(order),
            self._stacked_lora(self._lora(source)),
            (self.shard, source.split) if source.split and order is not None else None,
        )

    def stack(self, sources: Sequence[WeightSource]) -> Stack:
        widths = set()

        def read(source: WeightSource) -> Weight:
            weight, order = self._read(source)
            if order is not None:
                raise LoadError("GPTQ's desc_act is not supported for a mixture of experts")
            widths.add(getattr(weight := self._quantized(weight, source), "bits", 16))
            if len(widths) > 1:
                names = ", ".join(source.modules)
                raise LoadError(f"{names}: a layer's experts must all be quantized alike")
            return weight

        biases = [bias for bias in map(self._bias, sources) if bias is not None]
        return self.backend.stack(map(read, sources), torch.stack(biases) if biases else None)

    def by_head(self, sources: Sequence[WeightSource], *, transposed: bool) -> Forward:
        def read(source: WeightSource) -> Weight:
            weight, order = self._read(source)
            weight = weight.values(torch.float32) if isinstance(weight, Quantized) else weight
            weight = weight if order is None else weight[:, order.argsort()]
            return self._quantized(weight.T if transposed else weight, source)

        def read_lora(source: WeightSource) -> tuple[Stack, Stack] | None:
            pairs = self._lora(source)
            return self._stacked_lora([(b.T, a.T) for a, b in pairs] if transposed else pairs)

        matrices = self.backend.stack(map(read, sources))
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

    def _quantized(self, weight: Weight, source: WeightSource) -> Weight:
        if not self.bits or source.min_bits == 16 or isinstance(weight, Quantized):
            return weight
        return quantize(weight, max(self.bits, source.min_bits), self.backend.device)

    def _read(self, source: WeightSource) -> tuple[Weight, Tensor | None]:
        parts, rows = [], source.rows
        for module, outputs in source.modules.items():
            module_rows = None if rows is None else rows[rows < outputs]
            parts.append(self._read_one(source, self.stored_name(module), outputs, module_rows))
            rows = None if rows is None else rows[rows >= outputs] - outputs
        if len({None if order is None else tuple(order.tolist()) for _, order in parts}) > 1:
            names = ", ".join(map(self.stored_name, source.modules))
            raise LoadError(f"{names} are not quantized alike, which is not supported")
        return joined(_in_one_format([weight for weight, _ in parts])), parts[0][1]

    def _read_one(
        self, source: WeightSource, module: str, outputs: int, rows: Tensor | None
    ) -> tuple[Weight, Tensor | None]:
        """The file is memory-mapped, so slicing first avoids reading other ranks' shards."""
        shape, columns = (outputs, source.inputs), self._columns(source)
        weights, quantization, name = self.weights, self.quantization, f"{module}.weight"
        # A quantized checkpoint keeps some modules as floats.
        stored_as = weights.dtype(name) if quantization else None
        if source.expert:
            weight = source.expert.weight(weights, module, *shape)
        elif quantization and stored_as == FP8:
            weight = read_fp8(weights, quantization, module, shape)
        elif quantization and quantization.format != "fp8" and stored_as in (None, torch.int8):
            rows = torch.arange(outputs) if rows is None else rows
            if quantization.format == "compressed-tensors":
                return read_compressed(weights, module, shape, rows, columns)
            return read_awq_gptq(weights, quantization, module, shape, rows, columns)
        else:
            weight = weights.read(name, *shape)
        return _select_rows(weight[:, columns], rows), None

    def _bias(self, source: WeightSource) -> Tensor | None:
        if not source.biased:
            return None
        modules = [(self.stored_name(module), size) for module, size in source.modules.items()]
        if source.expert:
            parts = [source.expert.bias(self.weights, *module) for module in modules]
        else:
            parts = [self.weights.read(f"{module}.bias", size) for module, size in modules]
        # Row-parallel outputs are summed over the ranks, so only rank 0 adds their bias.
        return (
            None
            if source.split and self.shard.rank
            else _select_rows(torch.cat(parts), source.rows)
        )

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
            up = _select_rows(torch.block_diag(*(up for _, up in pairs)), source.rows)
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


def _in_one_format(weights: list[Weight]) -> list[Weight]:
    """Modules that are fused may be quantized differently. They take the widest one's format."""
    packed = [weight for weight in weights if isinstance(weight, Quantized)]
    if len(packed) < len(weights):
        return [w.values(torch.float32) if isinstance(w, Quantized) else w for w in weights]
    is_mixed = len({weight.bits for weight in packed}) > 1
    return [weight.in_eight_bits() for weight in packed] if is_mixed else weights


def _select_rows(tensor: Tensor, rows: Tensor | None) -> Tensor:
    """`tensor[rows]`, without a copy if that is the whole tensor in order."""
    return tensor if rows is None or rows.equal(torch.arange(len(tensor))) else tensor[rows]
