"""Weights that are stored as codes with scales: the form in which all backends take them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeAlias, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 32
"""Consecutive inputs whose codes are packed together. In most formats they share a scale."""
FP8_GROUP = 128
SUPERBLOCK = 256
"""Consecutive inputs whose groups' scales may share a scale of their own, as in k-quants."""

Format: TypeAlias = Literal["int4", "int5", "int6", "int8", "iq4", "fp4", "nvfp4", "fp8"]
"""What a code stands for: itself, an entry of GGUF's IQ4 table, an E2M1 float, or an E4M3 one."""

_BITS = {"int5": 5, "int6": 6, "int8": 8, "fp8": 8}  # the others have 4
_GROUP_SIZES = {"int6": 16, "nvfp4": 16, "fp8": FP8_GROUP}  # the others have GROUP
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_LEVELS = {"iq4": IQ4_LEVELS, "fp4": _E2M1, "nvfp4": _E2M1}
_FP8_NAN = 0x7F
_LOW_NIBBLES = 0x0F0F0F0F


@dataclass(frozen=True)
class Quantized:
    """A weight is `(level - zero) * scale * super_scale - min * super_min`.

    Each file format has some of those terms, in types of its own, and they are kept as they are.
    So no weight is rounded again, and the whole takes about as much memory as the file.
    """

    format: Format
    inputs: int
    codes: Tensor  # uint8 [outputs, inputs / GROUP, GROUP * bits / 8]
    """Below 8 bits, a group's byte `i` has the low 4 bits of input `i`, and above them those of
    `i + 16`. Any higher bits follow, in words whose byte `i % 4` has those of input `i`."""
    scales: Tensor  # [outputs, inputs / group_size]
    zeros: Tensor | None = None  # uint8, likewise
    """With neither zeros nor mins, an integer format's zero is the middle of its range."""
    mins: Tensor | None = None  # likewise; never beside zeros
    super_scales: Tensor | None = None  # [outputs, inputs / SUPERBLOCK]
    super_mins: Tensor | None = None

    @classmethod
    def from_codes(
        cls,
        format: Format,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        **others: Tensor,
    ) -> Self:
        """Pack `[outputs, inputs]` codes, given as one uint8 each."""
        inputs = codes.shape[1]
        codes = functional.pad(codes, (0, -inputs % GROUP)) if inputs % GROUP else codes
        packed = _packed(codes.contiguous().unflatten(1, (-1, GROUP)), _BITS.get(format, 4))
        return cls(format, inputs, packed, scales, zeros, **others)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    @property
    def bits(self) -> int:
        return _BITS.get(self.format, 4)

    @property
    def group_size(self) -> int:
        """How many inputs share a scale."""
        return _GROUP_SIZES.get(self.format, GROUP)

    @property
    def scale_tensors(self) -> tuple[Tensor | None, ...]:
        return self.scales, self.zeros, self.mins, self.super_scales, self.super_mins

    def __getitem__(self, outputs: Tensor | slice) -> "Quantized":
        return self._mapped(lambda tensor: tensor[outputs])

    def to(self, device: torch.device) -> "Quantized":
        """A copy, as a view of a file would change along with it."""
        return self._mapped(lambda tensor: tensor.to(device, copy=True).contiguous())

    def columns(self, inputs: slice) -> "Quantized":
        """They must begin at a multiple of `GROUP` and of `group_size`."""
        start, stop, _ = inputs.indices(self.inputs)
        if (start, stop) == (0, self.inputs):
            return self
        whole = self.without_superblocks() if start % SUPERBLOCK else self
        end = stop + -stop % GROUP
        sizes = GROUP, *[self.group_size] * 3, SUPERBLOCK, SUPERBLOCK
        parts = (
            None if tensor is None else tensor[:, start // size : -(-end // size)]
            for tensor, size in zip((whole.codes, *whole.scale_tensors), sizes, strict=True)
        )
        return Quantized(self.format, stop - start, *cast(tuple[Tensor, Tensor], parts))

    def without_superblocks(self) -> "Quantized":
        """The same weight, with each group's whole scale and min in float32."""

        def product(values: Tensor, factors: Tensor | None) -> Tensor:
            if factors is None:
                return values
            each = factors.float().repeat_interleave(SUPERBLOCK // self.group_size, 1)
            return values.float() * each[:, : values.shape[1]]

        scales = product(self.scales, self.super_scales)
        mins = None if self.mins is None else product(self.mins, self.super_mins)
        return replace(self, scales=scales, mins=mins, super_scales=None, super_mins=None)

    def levels(self) -> Tensor:
        """What each code stands for, less its zero point: float32, padded to whole groups."""
        codes = _unpacked(self.codes, self.bits).flatten(1)
        if self.format == "fp8":
            return codes.view(torch.float8_e4m3fn).float()
        if table := _LEVELS.get(self.format):
            return torch.tensor(table, dtype=torch.float32, device=codes.device)[codes.int()]
        if self.zeros is not None:
            return codes.float() - self.zeros.repeat_interleave(GROUP, 1)
        return codes.float() - (1 << self.bits - 1 if self.mins is None else 0)

    def values(self, dtype: torch.dtype) -> Tensor:
        """The dequantized weight, `[outputs, inputs]`."""
        whole, size, levels = self.without_superblocks(), self.group_size, self.levels()
        groups: Tensor = functional.pad(levels, (0, -levels.shape[1] % size)).unflatten(
            1, (-1, size)
        )
        groups *= whole.scales.float()[..., None]
        if whole.mins is not None:
            groups -= whole.mins.float()[..., None]
        return groups.flatten(1)[:, : self.inputs].to(dtype)

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> "Quantized":
        others = (None if tensor is None else function(tensor) for tensor in self.scale_tensors[1:])
        return Quantized(
            self.format, self.inputs, *map(function, (self.codes, self.scales)), *others
        )


_Weight = TypeVar("_Weight", bound=Tensor | Quantized)


def integer_format(bits: int) -> Format:
    return cast(Format, f"int{bits}")


def in_chunks(make: Callable[[slice], Quantized], shape: Sequence[int], values: int) -> Quantized:
    """Make a weight from ranges of rows with about this many values, to keep temporaries small."""
    (outputs, inputs), result = shape, None
    height = max(1, values // inputs)
    for first in range(0, max(outputs, 1), height):
        part = make(rows := slice(first, min(first + height, outputs)))
        result = result or part._mapped(lambda tensor: tensor.new_empty(outputs, *tensor.shape[1:]))
        pairs = zip(
            (result.codes, *result.scale_tensors), (part.codes, *part.scale_tensors), strict=True
        )
        for target, source in pairs:
            if target is not None and source is not None:
                target[rows] = source
    return cast(Quantized, result)


def rows_of(weight: _Weight, rows: Tensor | None) -> _Weight:
    """`weight[rows]`, without a copy if that is the whole of it in order."""
    is_whole = rows is None or rows.equal(torch.arange(weight.shape[0]))
    return weight if rows is None or is_whole else cast(_Weight, weight[rows])


def columns_of(weight: Tensor | Quantized, columns: slice) -> Tensor | Quantized:
    return weight.columns(columns) if isinstance(weight, Quantized) else weight[:, columns]


def layout_of(weight: Tensor | Quantized) -> Hashable:
    """Weights can be joined or stacked if this is equal."""
    if not isinstance(weight, Quantized):
        return None
    return weight.format, *(getattr(tensor, "dtype", None) for tensor in weight.scale_tensors)


def joined(weights: Sequence[Tensor | Quantized]) -> Tensor | Quantized:
    """Concatenate weights of one layout along their outputs."""
    first = weights[0]
    if len(weights) == 1:
        return first
    if not isinstance(first, Quantized):
        return torch.cat(cast(list[Tensor], weights))
    tensors = ((each.codes, *each.scale_tensors) for each in cast(list[Quantized], weights))
    parts = (None if each[0] is None else torch.cat(each) for each in zip(*tensors, strict=True))
    return Quantized(first.format, first.inputs, *cast(tuple[Tensor, Tensor], parts))


def scales_with_nans(weight: Quantized) -> Tensor:
    """An FP8 weight's, for kernels that would read a NaN among its codes as a number."""
    has_nan = (weight.codes & _FP8_NAN).flatten(1).amax(1, keepdim=True) == _FP8_NAN
    return weight.scales.masked_fill(has_nan, torch.nan)


def _packed(groups: Tensor, bits: int) -> Tensor:
    """From `[outputs, groups, GROUP]` bytes. This works on four codes at a time, as an int32."""
    if bits == 8:
        return groups
    quads = groups.view(torch.int32)
    low = quads & _LOW_NIBBLES
    words = [low[..., :4] | low[..., 4:] << 4]
    if extra := bits - 4:
        high = ((quads ^ low) >> 4).unflatten(-1, (extra, -1))
        words.append((high << _high_shifts(extra, groups.device)).sum(-1, dtype=torch.int32))
    return torch.cat(words, -1).view(torch.uint8)


def _unpacked(codes: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return codes
    low = torch.cat([codes[..., :16] & 15, codes[..., :16] >> 4], -1)
    if not (extra := bits - 4):
        return low
    shifts = _high_shifts(extra, codes.device).to(torch.uint8)[:, None]
    high: Tensor = codes[..., 16:].unflatten(-1, (extra, 1, 4)) >> shifts & (1 << extra) - 1
    return low | high.flatten(-3) << 4


def _high_shifts(extra_bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, extra_bits, dtype=torch.int32, device=device)
