"""What images change about a step's rows: their embeddings, their positions, and what they see."""

from collections.abc import Iterator

import torch

from tercet_engine.types.images import Tile
from tercet_engine.types.plan import Chunk, InputEmbeddings, Plan


def move_tile(tile: Tile, device: torch.device | str, dtype: torch.dtype | None = None) -> Tile:
    x, *deepstack = (tensor.to(device, dtype) for tensor in (tile.x, *tile.deepstack))
    return Tile(x, tile.patches, tuple(deepstack))


def merge_input_embeddings(plan: Plan, token_ids: list[int]) -> torch.Tensor | None:
    """The step's image embeddings. In `token_ids`, the token for row `i` becomes `-1 - i`."""
    parts, count = [], 0
    for image, rows, at in _image_rows(plan):
        token_ids[at : at + len(rows)] = range(-1 - count, -1 - count - len(rows), -1)
        parts.append(image.rows[rows.start : rows.stop])
        count += len(rows)
    return torch.cat(parts) if parts else None


def rope_positions(plan: Plan) -> list[tuple[int, int, int]]:
    """Each row's time, height and width positions for M-RoPE. Empty if no request has a grid."""
    if not any(image.grid for chunk in plan for image in chunk.request.input_embeddings):
        return []
    return [position for chunk in plan for position in _chunk_positions(chunk)]


def visible_ends(plan: Plan) -> list[int]:
    """For each row, one past the last position that it sees in a layer that is bidirectional.

    Empty if attention is causal for every row.
    """
    ends: list[int] = []
    for image, rows, at in _image_rows(plan):
        if image.bidirectional:
            ends = ends or [c.start + row + 1 for c in plan for row in range(c.rows)]
            ends[at : at + len(rows)] = [image.start + len(image.rows)] * len(rows)
    return ends


def _image_rows(plan: Plan) -> Iterator[tuple[InputEmbeddings, range, int]]:
    """Each image in the step, which of its rows are there, and the batch index of the first."""
    first = 0
    for chunk in plan:
        for image in chunk.request.input_embeddings:
            if rows := _rows_within(image, chunk.start, chunk.start + chunk.rows):
                yield image, rows, first + image.start + rows.start - chunk.start
        first += chunk.rows


def _rows_within(image: InputEmbeddings, start: int, end: int) -> range:
    """Which of its rows lie between these positions of the prompt."""
    return range(max(start - image.start, 0), min(end - image.start, len(image.rows)))


def _chunk_positions(chunk: Chunk) -> Iterator[tuple[int, int, int]]:
    """An image takes only as many positions as its longer side, so later text is shifted back."""
    index, end, shift = chunk.start, chunk.start + chunk.rows, 0
    for image in chunk.request.input_embeddings:
        if image.grid is None or image.start >= end:
            continue
        height, width = image.grid
        yield from ((p, p, p) for p in range(index - shift, image.start - shift))
        corner = image.start - shift
        for row in _rows_within(image, index, end):
            yield corner, corner + row // width, corner + row % width
        index = max(index, image.start + height * width)
        shift += height * width - max(height, width)
    yield from ((p, p, p) for p in range(index - shift, end - shift))
