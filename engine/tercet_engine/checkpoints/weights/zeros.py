"""Refuses a file of weights with a stretch of zeros, which a download that was cut short leaves.

Downloaders often give a file its full size first. Of a healthy tensor, this reads only the start.
"""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tercet_engine.types.errors import LoadError

# Others may be zero on purpose: LoRA's B, an unused expert, a router, an added layer's outputs.
_NEVER_ZERO = re.compile(
    r"(?!.*experts)(.*\.)?"
    r"((q|k|v|qkv|gate|up|gate_up)_proj|query|key|value|embed_tokens|lm_head|lora_A"
    r"|attn_[qkv]+|ffn_(gate|up)|token_embd|^output)\.(q?weight|weight_packed)"
)
_FIRST_BYTES, _CHUNK_BYTES = 256, 2**20
_RUN_BYTES = 16  # a row of trained weights does not end in so many zeros by chance


class Extent(NamedTuple):
    """Where a tensor lies in its file."""

    start: int
    end: int
    name: str
    shape: Sequence[int]

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) > 1


def check_no_zero_fill(path: Path, tensors: Iterable[Extent]) -> None:
    with path.open("rb") as file:
        lost = _first_lost(file, sorted(each for each in tensors if each.end > each.start))
    if lost:
        raise LoadError(
            f"{path} has zeros in place of the matrix {lost.name}, "
            "as after a download that was cut short; download it again"
        )


def _first_lost(file: BinaryIO, tensors: Sequence[Extent]) -> Extent | None:
    empty = {each.name for each in tensors if _is_empty(file, each)}
    # A model that was built by hand may have the same matrix empty in every layer.
    trained = {_in_any_layer(each.name) for each in tensors if each.name not in empty}
    last_trained, tail = None, list[Extent]()
    for is_empty, group in groupby(tensors, lambda each: each.name in empty):
        run = [*group]
        if not is_empty:
            last_trained, tail = run[-1], []
            continue
        tail, ends_file = [each for each in run if each.is_matrix], run[-1] is tensors[-1]
        names = (each.name for each in tail if _NEVER_ZERO.fullmatch(each.name))
        if any(ends_file or _in_any_layer(name) in trained for name in names):
            return tail[0]
    if last_trained is None:
        return None
    if tail and _ends_in_zeros(file, last_trained):
        return tail[0]
    if last_trained.is_matrix and _stops_inside_a_row(file, last_trained):
        return last_trained
    return None


def _in_any_layer(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _is_empty(file: BinaryIO, tensor: Extent) -> bool:
    size = _FIRST_BYTES
    file.seek(tensor.start)
    while chunk := file.read(min(size, tensor.end - file.tell())):
        if chunk.count(0) < len(chunk):
            return False
        size = _CHUNK_BYTES
    return True


def _ends_in_zeros(file: BinaryIO, tensor: Extent) -> bool:
    file.seek(start := max(tensor.end - _RUN_BYTES, tensor.start))
    return not any(file.read(tensor.end - start))


def _stops_inside_a_row(file: BinaryIO, matrix: Extent) -> bool:
    """Whether dense values give way to zeros in the middle of a row. Padding is whole rows."""
    row_bytes = (matrix.end - matrix.start) * matrix.shape[-1] // math.prod(matrix.shape)
    for start in range(matrix.end - row_bytes, matrix.start - 1, -row_bytes):
        file.seek(start)
        if values := file.read(row_bytes).rstrip(b"\0"):
            is_dense = len(values) >= _RUN_BYTES and values.count(0) < 0.75 * len(values)
            return is_dense and len(values) <= row_bytes - _RUN_BYTES
    return False
