"""What the server's process learns of an embedder or a reranker from loading its weights."""

from typing import NamedTuple


class EmbeddingShape(NamedTuple):
    vocabulary: int
    max_positions: int | None
    dimensions: int
    normalized: bool
    token_types: int
    """How many token type ids it tells apart, or 0 if it takes none."""
