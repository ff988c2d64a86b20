"""What a model's parts load their weights through. Tensor names here are Llama's."""

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from typing import Self, TypeVar

from torch import Tensor

from tercet_engine.models.architecture import Architecture, StepInput
from tercet_engine.models.projections import Projection, WeightLoader, WeightSource
from tercet_engine.models.shard import Shard
from tercet_engine.models.step import Forward
from tercet_kernels.caches import CacheSpec
from tercet_kernels.interface import Stack

_Input = TypeVar("_Input", bound=StepInput)


class Builder:
    """It stands at one module, such as `model.layers.3.mlp`, and takes names relative to that."""

    def __init__(
        self, arch: Architecture, loader: WeightLoader, shard: Shard, context: int
    ) -> None:
        self.arch = arch
        self.hidden = arch.hidden
        self.shard = shard
        self.context = context
        self.caches: list[CacheSpec] = []
        self.inputs: dict[StepInput, Forward] = {}
        self._loader = loader
        self.prefix = ""
        self._root = self

    def at(self, name: str) -> Self:
        child = copy(self)
        child.prefix = f"{self.prefix}{name}."
        return child

    def has(self, name: str) -> bool:
        return self._loader.has(self.prefix + name)

    def ignore(self, *modules: str) -> None:
        """The checkpoint may have these, though nothing reads them."""
        for module in modules:
            self._loader.ignore(self.prefix + module)

    def cache(self, spec: CacheSpec) -> int:
        """Add a cache, and return its index in `Step.caches`."""
        self.caches.append(spec)
        return len(self.caches) - 1

    def earlier_cache(self, spec: CacheSpec) -> int:
        """The index of the last cache of this kind."""
        return max(index for index, earlier in enumerate(self.caches) if earlier == spec)

    def step_input(self, part: _Input) -> _Input:
        """Have it computed in each step, and return its key in `Step.inputs`."""
        if part not in self.inputs:
            self.inputs[part] = part.load(self._root.at("model"))
        return part

    def tensor(self, name: str, *shape: int, integers: bool = False) -> Tensor:
        """A view of the checkpoint, on the host. A size of -1 stands for any."""
        return self._loader.tensor(self.prefix + name, shape, integers=integers)

    def cache_scale(self, kind: str) -> float:
        """For an FP8 cache's `k` or `v`, if the checkpoint has calibrated one."""
        names = f"{kind}_scale", f"{kind}_proj.{kind}_scale", f"attn.{kind}_scale", "kv_scale"
        scales = (self._loader.largest(self.prefix + name) for name in names if self.has(name))
        return next((scale for scale in scales if 0 < scale < math.inf), 1.0)

    def constant(self, values: Tensor) -> Tensor:
        return self._loader.constant(values)

    def activations(self, values: Tensor) -> Tensor:
        """What a `host_call` must return for these values."""
        return self._loader.activations(values)

    def norm_weight(self, module: str, width: int) -> Tensor:
        return self.tensor(f"{module}.weight", width).float() + self.arch.norm_offset

    def norm(self, module: str, width: int = 0, eps: float = 0) -> Forward:
        weight = self.constant(self.norm_weight(module, width or self.hidden))
        return lambda step, x: step.ops.rms_norm(x, weight, eps or self.arch.norm_eps)

    def layer_norm(self, module: str, *, biased: bool = True) -> Forward:
        """What encoders have where decoders have RMSNorm."""
        weight = self.constant(self.tensor(f"{module}.weight", self.hidden))
        bias = self.constant(self.tensor(f"{module}.bias", self.hidden)) if biased else None
        return lambda step, x: step.ops.layer_norm(x, weight, bias, self.arch.norm_eps)

    def head_norm(self, weights: Tensor) -> Forward:
        """`weights` is `[heads, head_dim]`."""
        constant = self.constant(weights)
        return lambda step, x: step.ops.head_norm(x, constant, self.arch.norm_eps)

    def linear(
        self,
        modules: Mapping[str, int],
        inputs: int,
        rows: Tensor | None = None,
        *,
        biased: bool = False,
        min_bits: int = 4,
        is_table: bool = False,
        screened: bool = False,
    ) -> Projection:
        """Modules fused into one matmul: replicated, or column-parallel if `rows` is a shard."""
        source = WeightSource(
            modules,
            inputs,
            rows,
            biased=biased,
            min_bits=min_bits,
            is_table=is_table,
            screened=screened,
        )
        return self._loader.projection(self._placed(source))

    def output(self, module: str, width: int, *, biased: bool = False) -> Forward:
        """A row-parallel projection from each rank's `width` inputs, with its all-reduce."""
        partial_sum = self.row_parallel(module, [width] * self.shard.size, biased=biased)
        return lambda step, x: step.all_reduce(partial_sum(step, x), self.hidden)

    def row_parallel(self, module: str, widths: Sequence[int], *, biased: bool) -> Projection:
        source = WeightSource({module: self.hidden}, sum(widths), split=widths, biased=biased)
        return self._loader.projection(self._placed(source))

    def stack(self, sources: Iterable[WeightSource]) -> Stack:
        return self._loader.stack([self._placed(source) for source in sources])

    def by_head(
        self, module: str, shape: tuple[int, int], rows: Tensor, *, transposed: bool = False
    ) -> Forward:
        """Each head through its own rows of one module's weight. `rows` is `[heads, count]`."""
        sources = [WeightSource({module: shape[0]}, shape[1], its_rows) for its_rows in rows]
        return self._loader.by_head([*map(self._placed, sources)], transposed=transposed)

    def _placed(self, source: WeightSource) -> WeightSource:
        modules = {self.prefix + name: size for name, size in source.modules.items()}
        return source._replace(modules=modules)


def head_rows(heads: Tensor, head_dim: int) -> Tensor:
    """The outputs of these heads: `[heads, head_dim]`."""
    return heads[:, None] * head_dim + heads.new_tensor(range(head_dim))
