"""Tokenizes and checks the inputs of an embedder, and splits an encoder's into batches."""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tercet_engine.embedding.pairs import (
    MAX_CHARACTERS_PER_TOKEN,
    TEXTS_AT_ONCE,
    Tokens,
)
from tercet_engine.inputs.limits import check_ids, too_long
from tercet_engine.inputs.text import TextInputs
from tercet_engine.types.client import Client
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.plan import Request
from tercet_engine.types.sampling import Sampling

_NO_SAMPLING = Sampling()


@dataclass(frozen=True, slots=True)
class Embeddings:
    vectors: Sequence["array[float]"]
    """One float32 array for each input."""
    prompt_tokens: int


@dataclass(frozen=True, kw_only=True)
class EncoderInputs(TextInputs):
    """The counterpart of `InputProcessor`, for a model that computes each input in one step."""

    batch_tokens: int
    batch_inputs: int

    def as_requests(self, inputs: Sequence[Tokens], client: Client) -> list[Request]:
        unsampled = 0, frozenset[int](), _NO_SAMPLING, 0, next(self._request_ids)
        return [
            Request(number, ids, *unsampled, token_types=types, client=client)
            for (ids, types), number in zip(inputs, self._request_ids, strict=False)
        ]

    def batches(self, requests: Sequence[Request]) -> Iterator[list[Request]]:
        """A step's worth at a time, so that a large request lets others in between."""
        batch: list[Request] = []
        tokens = 0
        for request in sorted(requests, key=lambda request: len(request.prompt)):
            tokens += len(request.prompt)
            if batch and (tokens > self.batch_tokens or len(batch) == self.batch_inputs):
                yield batch
                batch, tokens = [], len(request.prompt)
            batch.append(request)
        yield batch


@dataclass(frozen=True, kw_only=True)
class EmbeddingInputs(EncoderInputs):
    dimensions: int
    normalized: bool
    prefix: str
    lower_case: bool

    def tokenize(self, inputs: Sequence[str | Sequence[int]], keep: int | None) -> list[Tokens]:
        """This blocks. An input is truncated to `keep` tokens, if that is given."""
        if isinstance(inputs, str) or not inputs:
            raise InvalidRequestError("input must hold at least one text", "input")
        before, after = self.tokenizer.bos_and_eos()
        if keep is not None and keep <= len(before + after):
            raise InvalidRequestError(f"a cut to {keep} tokens leaves none of the text", "truncate")
        encoded = self._encode([text for text in inputs if isinstance(text, str)])
        checked = []
        for index, item in enumerate(inputs):
            ids = next(encoded) if isinstance(item, str) else self._check_ids(item, before, after)
            if keep is not None and len(ids) > (limit := min(keep, self.context)):
                if self.tokenizer.truncates_left:
                    ids = before + ids[len(ids) - limit + len(before) :]
                else:
                    ids = ids[: limit - len(after)] + after
            self._check_length(len(ids), f"input[{index}]")
            if keep is None and len(item) > self._max_characters:
                problem = f"input[{index}] has over {self._max_characters} characters"
                raise InvalidRequestError(problem, "input")
            checked.append(Tokens(tuple(ids)))
        return checked

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None and not 0 < dimensions <= self.dimensions:
            raise InvalidRequestError(
                f"dimensions must be from 1 to {self.dimensions}, not {dimensions}", "dimensions"
            )

    def shorten(self, vector: Sequence[float], dimensions: int | None) -> "array[float]":
        values = array("f", vector[:dimensions])
        if self.normalized and len(values) < len(vector) and (norm := math.hypot(*values)):
            return array("f", [value / norm for value in values])
        return values

    @property
    def _max_characters(self) -> int:
        return self.context * MAX_CHARACTERS_PER_TOKEN

    def _encode(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """Only what could fit, a few texts at a time: tokenizing 1 MB takes about 200 MB."""
        most = self._max_characters
        kept = slice(-most, None) if self.tokenizer.truncates_left else slice(most)
        for first in range(0, len(texts), TEXTS_AT_ONCE):
            some = texts[first : first + TEXTS_AT_ONCE]
            cut = [self.prefix + text[kept] for text in some]
            yield from self.tokenizer.encode_all([t.lower() if self.lower_case else t for t in cut])

    def _check_ids(self, item: Sequence[int], before: list[int], after: list[int]) -> list[int]:
        """Token ids from another model's tokenizer would silently give a meaningless vector."""
        ids = list(item)
        if ids[: len(before)] != before or ids[len(ids) - len(after) :] != after:
            raise InvalidRequestError(
                "input holds token ids that are not this model's: they lack its special tokens. "
                "Send text; in LangChain, set check_embedding_ctx_length=False",
                "input",
            )
        check_ids(ids, self.vocabulary, "input")
        return ids

    def _check_length(self, tokens: int, name: str) -> None:
        if not tokens:
            raise InvalidRequestError(f"{name} has no tokens", "input")
        if tokens > self.context:
            advice = " Split the text, or ask for it to be cut with truncate_prompt_tokens."
            problem = f"{name} has {tokens} tokens or more, which"
            raise too_long(problem, self.context, "input", advice)
