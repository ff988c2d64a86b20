"""The plain data of an encoder, which computes each input in one step, and keeps no cache."""

from dataclasses import dataclass
from typing import NamedTuple

from tercet_engine.types.client import Client


class Tokens(NamedTuple):
    """One input of an encoder."""

    token_ids: tuple[int, ...]
    token_types: tuple[int, ...] = ()
    """For a cross-encoder that takes them: each token's token type id."""
    pooling_start: int = 0
    """For an embedder that leaves its saved prompt out of the pooling: the first token pooled."""


class EncoderRequest(NamedTuple):
    id: int
    tokens: Tokens
    group: int
    """The same for all inputs of one caller's request."""
    client: Client

    @property
    def input_tokens(self) -> int:
        return len(self.tokens.token_ids)


@dataclass(frozen=True)
class QueuedInput:
    """A request in the encoder's queue, or in a step."""

    request: EncoderRequest
    arrival: int

    @property
    def rows(self) -> int:
        return self.request.input_tokens
