"""What the server's process learns of an embedding model from loading its weights."""

from typing import NamedTuple


class EmbeddingShape(NamedTuple):
    vocabulary: int
    max_positions: int | None
    dimensions: int
    normalized: bool
