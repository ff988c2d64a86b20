"""Weights that are stored as codes with scales: the form in which all backends take them."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 32
"""Consecutive inputs whose codes are packed together. In most formats they share a scale."""
FP8_GROUP = 128
SUPERBLOCK = 256
"""Consecutive inputs whose groups' scales may share a scale of their own, as in k-quants."""

Format: TypeAlias = Literal[
    "int2", "int3", "int4", "int5", "int6", "int8", "fp4", "nvfp4", "fp8",
    "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4",
]  # fmt: skip
"""What a code stands for: itself, an E2M1 or E4M3 float, or a level of that type of GGUF's."""

GRID_WIDTHS = {"iq2_xxs": 8, "iq2_xs": 8, "iq3_xxs": 4}
"""In these formats, that many weights share an index into a grid, and each has a sign bit.

A lookup in a grid is slow, so the other IQ formats spend a little memory on a code for each weight.
"""
GRID_UNIT = 1 / 8

_BITS = {  # the others have 4
    "int2": 2,
    "int3": 3,
    "int5": 5,
    "int6": 6,
    "int8": 8,
    "fp8": 8,
    "iq2_xxs": 2,
    "iq2_xs": 2,
    "iq2_s": 3,
    "iq3_xxs": 3,
}
_GROUP_SIZES = {  # the others have GROUP
    **dict.fromkeys(["int2", "int3", "int6", "nvfp4", "iq2_xs", "iq2_s"], 16),
    "fp8": FP8_GROUP,
}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
LEVELS: Mapping[str, Sequence[float]] = {
    "fp4": _E2M1,
    "nvfp4": _E2M1,
    "iq2_s": [level * GRID_UNIT for level in (8, 25, 43, 0, -8, -25, -43, 0)],
    "iq3_s": range(-15, 16, 2),
    "iq4": IQ4_LEVELS,
}
_FP8_NAN = 0x7F
_EACH_BYTE = 0x01010101
_SIGN_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the quads, by their bit in a word of signs


@dataclass(frozen=True)
class Quantized:
    """A weight is `(level - zero) * scale * super_scale - min * super_min`.

    Each file format has some of those terms, in types of its own, and they are kept as they are.
    So no weight is rounded again, and the whole takes about as much memory as the file.
    """

    format: Format
    inputs: int
    codes: Tensor  # uint8 [outputs, inputs / GROUP, GROUP * bits / 8]
    """Below 8 bits, they are cut into planes of 4, 2 and 1 bits, the lowest bits first. Input `i`
    is in byte `i % 4` of a plane's word. With 4 bits, the high nibbles are for `i >= 16`.
    With a grid, a group has the low bytes of its indexes, and then a word of signs."""
    scales: Tensor  # [outputs, inputs / group_size]
    """Or half as many, if it `has_paired_scales`."""
    zeros: Tensor | None = None  # uint8, likewise
    """With neither zeros nor mins, an integer format's zero is the middle of its range."""
    mins: Tensor | None = None  # likewise; never beside zeros
    super_scales: Tensor | None = None  # [outputs, inputs / SUPERBLOCK]
    super_mins: Tensor | None = None
    high_bits: Tensor | None = None  # uint8 [outputs, inputs / GROUP]
    """The ninth bit of each of a group's four indexes, if the grid has 512 entries."""
    grid: bytes = b""  # int8 [entries, GRID_WIDTHS[format], 2]
    """Each weight's level if its sign bit is clear, and if it is set, in `GRID_UNIT`s."""

    @classmethod
    def from_codes(
        cls,
        format: Format,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        **others: Any,
    ) -> Self:
        """Pack `[outputs, inputs]` codes, given as one uint8 each."""
        inputs = codes.shape[1]
        codes = functional.pad(codes, (0, -inputs % GROUP)) if inputs % GROUP else codes
        packed = _packed(codes.contiguous().unflatten(1, (-1, GROUP)), _BITS.get(format, 4))
        return cls(format, inputs, packed, scales, zeros, **others)

    @classmethod
    def from_grid(
        cls, format: Format, grid: Tensor, indexes: Tensor, signs: Tensor, **scales: Tensor
    ) -> Self:
        """`indexes` is `[outputs, inputs / width]`. `signs` is 0 or 1 for each input, as uint8."""
        indexes = indexes.unflatten(1, (-1, GROUP // grid.shape[1]))
        quads = signs.unflatten(1, (-1, 8, 4))[:, :, _SIGN_ORDER].flatten(2)
        codes = torch.cat([indexes.to(torch.uint8), _packed(quads, 1)], -1)
        high = indexes >> 8 << torch.arange(indexes.shape[-1])
        high_bits = high.sum(-1, dtype=torch.uint8) if len(grid) > 256 else None
        table = grid.to(torch.int8).numpy().tobytes()
        return cls(format, signs.shape[1], codes, **scales, high_bits=high_bits, grid=table)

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
        """All that has a value for each group or superblock."""
        supers = self.super_scales, self.super_mins
        return self.scales, self.zeros, self.mins, *supers, self.high_bits

    @property
    def has_paired_scales(self) -> bool:
        """Whether each nibble `s` of its scales stands for `2 * s + 1`, the low one first."""
        return self.format == "iq2_s" and self.scales.dtype == torch.uint8

    def grid_levels(self) -> Tensor:
        levels = torch.frombuffer(bytearray(self.grid), dtype=torch.int8)
        return levels.view(-1, GRID_WIDTHS[self.format], 2)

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
        sizes = (
            GROUP,
            *[self.group_size << whole.has_paired_scales] * 3,
            SUPERBLOCK,
            SUPERBLOCK,
            GROUP,
        )
        parts = (
            None if tensor is None else tensor[:, start // size : -(-end // size)]
            for tensor, size in zip((whole.codes, *whole.scale_tensors), sizes, strict=True)
        )
        return self._with_tensors(parts, stop - start)

    def without_superblocks(self) -> "Quantized":
        """The same weight, with each group's whole scale and min in float32."""

        def product(values: Tensor, factors: Tensor | None) -> Tensor:
            if factors is None:
                return values
            each = factors.float().repeat_interleave(SUPERBLOCK // self.group_size, 1)
            return values.float() * each[:, : values.shape[1]]

        scales = self.scales
        if self.has_paired_scales:
            scales = torch.stack([scales & 15, scales >> 4], -1).flatten(1) * 2.0 + 1
        scales = product(scales, self.super_scales)
        mins = None if self.mins is None else product(self.mins, self.super_mins)
        return replace(self, scales=scales, mins=mins, super_scales=None, super_mins=None)

    def levels(self) -> Tensor:
        """What each code stands for, less its zero point: float32, padded to whole groups."""
        if self.grid:
            return self._levels_in_grid()
        codes = _unpacked(self.codes, self.bits).flatten(1)
        if self.format == "fp8":
            return codes.view(torch.float8_e4m3fn).float()
        if table := LEVELS.get(self.format):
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

    def _levels_in_grid(self) -> Tensor:
        indexes, signs = self.codes[..., :-4].int(), _unpacked(self.codes[..., -4:], 1)
        if self.high_bits is not None:
            places = torch.arange(4, device=indexes.device)
            indexes |= (self.high_bits[..., None] >> places & 1) << 8
        signs = signs.unflatten(-1, (2, 4, 4)).transpose(2, 3).flatten(1)  # undoes `_SIGN_ORDER`
        pairs = self.grid_levels().to(indexes.device)[indexes].flatten(1, 3)
        return torch.where(signs.bool(), pairs[..., 1], pairs[..., 0]) * GRID_UNIT

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> "Quantized":
        tensors = self.codes, *self.scale_tensors
        mapped = (None if each is None else function(each) for each in tensors)
        return self._with_tensors(mapped, self.inputs)

    def _with_tensors(self, tensors: Iterable[Tensor | None], inputs: int) -> "Quantized":
        """They are the codes, and `scale_tensors`."""
        own = cast(tuple[Tensor, Tensor], tensors)
        return Quantized(self.format, inputs, *own, grid=self.grid)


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
    types = (getattr(tensor, "dtype", None) for tensor in weight.scale_tensors)
    return weight.format, weight.grid, *types


def joined(weights: Sequence[Tensor | Quantized]) -> Tensor | Quantized:
    """Concatenate weights of one layout along their outputs."""
    first = weights[0]
    if len(weights) == 1:
        return first
    if not isinstance(first, Quantized):
        return torch.cat(cast(list[Tensor], weights))
    tensors = ((each.codes, *each.scale_tensors) for each in cast(list[Quantized], weights))
    parts = (None if each[0] is None else torch.cat(each) for each in zip(*tensors, strict=True))
    return first._with_tensors(parts, first.inputs)


def scales_with_nans(weight: Quantized) -> Tensor:
    """An FP8 weight's, for kernels that would read a NaN among its codes as a number."""
    has_nan = (weight.codes & _FP8_NAN).flatten(1).amax(1, keepdim=True) == _FP8_NAN
    return weight.scales.masked_fill(has_nan, torch.nan)


def _planes(bits: int) -> list[int]:
    return [width for width in (4, 2, 1) if bits & width]


def _packed(groups: Tensor, bits: int) -> Tensor:
    """From `[outputs, groups, GROUP]` bytes. This works on four codes at a time, as an int32."""
    if bits == 8:
        return groups
    quads, words = groups.view(torch.int32), []
    for width in _planes(bits):
        plane, quads = quads & _EACH_BYTE * (2**width - 1), quads >> width
        if width == 4:
            words.append(plane[..., :4] | plane[..., 4:] << 4)
        else:
            shifts = torch.arange(0, 8, width, dtype=torch.int32, device=groups.device)
            words.append((plane.unflatten(-1, (width, -1)) << shifts).sum(-1, dtype=torch.int32))
    return torch.cat(words, -1).view(torch.uint8)


def _unpacked(codes: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return codes
    result, done = codes.new_zeros(*codes.shape[:-1], GROUP), 0
    for width in _planes(bits):
        words = codes[..., 4 * done :][..., : 4 * width].unflatten(-1, (-1, 1, max(width**2, 4)))
        shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=codes.device)[:, None]
        result |= (words >> shifts & 2**width - 1).flatten(-3) << done
        done += width
    return result
