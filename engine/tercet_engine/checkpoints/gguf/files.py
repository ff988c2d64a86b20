"""Reads the headers of a GGUF file or of all its splits, and rows of its tensors."""

import math
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from tercet_engine.checkpoints.weights.zeros import Extent, check_no_zero_fill
from tercet_engine.types.errors import LoadError, one_line

_MAX_ENTRIES = 2**16  # keys or tensors in one file
_MAX_ITEMS = 2**22  # in an array
_MAX_HEADER_BYTES = 2**28


class StoredTensor(NamedTuple):
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in PyTorch's order
    path: Path
    offset: int
    row_bytes: int

    @property
    def rows(self) -> int:
        """All the dimensions but the last count as rows."""
        return math.prod(self.shape[:-1])

    @property
    def extent(self) -> Extent:
        return Extent(self.offset, self.offset + self.rows * self.row_bytes, self.name, self.shape)

    def read(self, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        """The file is not mapped, as its pages would count as memory beside the packed copy."""
        first, count = int(rows.min()), int(np.ptp(rows)) + 1
        start = self.offset + first * self.row_bytes
        stored = np.fromfile(self.path, np.uint8, count * self.row_bytes, offset=start)
        stored = stored.reshape(count, self.row_bytes)
        return stored if (np.diff(rows) == 1).all() else stored[rows - first]


class GgufFile(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_gguf(paths: Sequence[Path]) -> GgufFile:
    """`paths` is a file, or its splits in order. The first has the metadata."""
    metadata, tensors = _read_one(paths[0])
    if (count := metadata.get("split.count") or 1) != len(paths):
        raise LoadError(
            f"{paths[0]} is one of {count} splits; all must lie beside it, with their own names"
        )
    for number, path in enumerate(paths[1:], 1):
        its_metadata, its_tensors = _read_one(path)
        if its_metadata.get("split.no") != number or its_tensors.keys() & tensors:
            raise LoadError(f"{path} is not split {number + 1} of {paths[0].name}")
        tensors |= its_tensors
    return GgufFile(metadata, tensors)


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _read_one(path: Path) -> GgufFile:
    try:
        if not is_gguf(path):
            raise ValueError("it is not a GGUF file; for another format, name the folder")
        reader = _Reader(path)
        metadata = {key: reader.value(field) for key, field in reader.fields.items()}
        tensors = {each.name: _stored(each, path) for each in reader.tensors}
        check_no_zero_fill(path, (each.extent for each in tensors.values()))
        return GgufFile(metadata, tensors)
    except (OSError, ValueError, KeyError, IndexError, OverflowError, struct.error) as error:
        reason = re.sub(
            r"^(?:np.uint32\()?(\d+)\)? is not a valid GGMLQ.*",
            r"it has a tensor of type \1, which this version of the gguf package does not know",
            one_line(error),
        )
        raise LoadError(f"cannot read {path}: {reason}") from error


def _stored(tensor: gguf.ReaderTensor, path: Path) -> StoredTensor:
    shape = tuple(map(int, tensor.shape[::-1]))
    if not shape or 0 in shape:
        raise ValueError(f"its tensor {tensor.name} is empty")
    row_bytes = tensor.n_bytes // math.prod(shape[:-1])
    return StoredTensor(tensor.name, tensor.tensor_type, shape, path, tensor.data_offset, row_bytes)


class _Reader(gguf.GGUFReader):
    """The package's reader makes NumPy arrays for each item of an array, and trusts every count.

    A vocabulary would take ten seconds, and a damaged count all the memory. This overrides private
    methods, so `pyproject.toml` fixes the package's minor version.
    """

    def __init__(self, path: Path) -> None:
        self._arrays: dict[int, list[Any]] = {}  # by the id of the part that stands for each
        self._in_header = True
        super().__init__(path)

    def value(self, field: gguf.ReaderField) -> Any:
        if field.types == [GGUFValueType.STRING]:  # a description may be in any encoding
            return str(field.parts[-1].data, "utf-8", "replace")
        is_array = field.types == [GGUFValueType.ARRAY]
        return self._arrays[id(field.parts[-1])] if is_array else field.contents()

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        end = offset + np.dtype(dtype).itemsize * int(count)
        if end > len(self.data):
            raise ValueError(
                f"it is truncated or damaged: {end} bytes are needed, of {len(self.data)}"
            )
        if self._in_header and end > _MAX_HEADER_BYTES:
            raise ValueError("its header is damaged")
        return super()._get(offset, dtype, count, override_order)

    def _build_fields(self, offs: int, count: int) -> int:
        if self.byte_order != "I":
            raise ValueError("it is for a machine with the other byte order")
        if max(count, self.fields["GGUF.tensor_count"].contents()) > _MAX_ENTRIES:
            raise ValueError("its header is damaged")
        return super()._build_fields(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self._in_header = False
        with np.errstate(over="ignore"):  # a damaged size then fails the checks that follow
            super()._build_tensors(int(start_offs), fields)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        head = self._get(orig_offs, np.uint8, 12)
        (number, count), offset = struct.unpack("<IQ", head), orig_offs + 12
        if count > _MAX_ITEMS or (kind := GGUFValueType(number)) == GGUFValueType.ARRAY:
            raise ValueError("its header has an array that is damaged, or nested")
        if kind == GGUFValueType.STRING:
            self._arrays[id(head)], offset = self._strings(offset, count)
        else:
            values = self._get(offset, self.gguf_scalar_to_np[kind], count)
            self._arrays[id(head)], offset = values.tolist(), offset + values.nbytes
        # The base class finds the next field by adding up the sizes of these parts.
        parts = [self.data[orig_offs + 12 : offset], head]
        return offset - orig_offs, parts, [], [GGUFValueType.ARRAY]

    def _strings(self, offset: int, count: int) -> tuple[list[str], int]:
        header, strings = self.data[:_MAX_HEADER_BYTES].data, []
        for _ in range(count):
            start = offset + 8
            offset = start + int.from_bytes(header[offset:start], "little")
            if offset > len(header):
                raise ValueError("it is truncated or damaged, inside its header")
            strings.append(str(header[start:offset], "utf-8"))
        return strings, offset
