"""A table with a row for each token, sharded by vocabulary: the embeddings, or the LM head."""

from tercet_engine.models.builder import Builder
from tercet_engine.models.step import Rows, Step


class Embedding:
    def __init__(
        self,
        builder: Builder,
        module: str,
        width: int,
        stored_rows: int = 0,
        screened: bool = False,
    ) -> None:
        """`stored_rows` is for a table that is longer than the vocabulary."""
        rows = builder.shard.own_rows(builder.arch.vocabulary)
        # The logits are sensitive to these weights, so they keep 8 bits.
        modules = {module: stored_rows or builder.arch.vocabulary}
        self.projection = builder.linear(
            modules, width, rows, min_bits=8, is_table=True, screened=screened
        )
        self.first_token = int(rows[0]) if builder.shard.size > 1 else None
        self._width = width

    def __call__(self, step: Step, scale: float, image_token: int | None = None) -> Rows:
        x = step.ops.embed(self.projection.table, scale, self.first_token, image_token)
        return step.all_reduce(x, self._width)
