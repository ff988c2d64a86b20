"""Tokenizes and checks the inputs of an embedder, and splits an encoder's into batches."""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tercet_engine.checkpoints.saved_prompts import SavedPrompts
from tercet_engine.inputs.limits import check_ids, too_long
from tercet_engine.inputs.text import TextInputs
from tercet_engine.inputs.windows import in_batches
from tercet_engine.types.client import Client
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.plan import Request
from tercet_engine.types.sampling import Sampling

MAX_CHARACTERS_PER_TOKEN = 64  # far more than any text has

_NO_SAMPLING = Sampling()


class Tokens(NamedTuple):
    """One input of an encoder."""

    token_ids: tuple[int, ...]
    token_types: tuple[int, ...] = ()
    pooling_start: int = 0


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
            Request(number, ids, *unsampled, token_types=types, pooling_start=start, client=client)
            for (ids, types, start), number in zip(inputs, self._request_ids, strict=False)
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
    prompts: SavedPrompts
    include_prompt: bool
    """Whether the prompt's tokens are pooled with the text's."""
    lower_case: bool

    def tokenize(
        self,
        inputs: Sequence[str | Sequence[int]],
        keep: int | None,
        prompt_name: str | None,
        input_type: str | None,
    ) -> list[Tokens]:
        """This blocks. An input is truncated to `keep` tokens, if that is given."""
        if isinstance(inputs, str) or not inputs:
            raise InvalidRequestError("input must hold at least one text", "input")
        prompt = self.prompts.choose(prompt_name, input_type)
        texts = [text for text in inputs if isinstance(text, str)]
        if prompt and (prompt_name or input_type) and len(texts) < len(inputs):
            raise InvalidRequestError("input must be text, to have a prompt put before it", "input")
        before, after = self.tokenizer.bos_and_eos()
        [empty] = self._encode([""], prompt)
        if keep is not None and keep <= len(empty):
            raise InvalidRequestError(f"a cut to {keep} tokens leaves none of the text", "truncate")
        unpooled = 0
        if prompt and not self.include_prompt:
            # As sentence-transformers counts them: all but a last special token.
            unpooled = len(empty) - (
                self.tokenizer.decode(empty[-1:]) in self.tokenizer.special_texts
            )
        encoded = self._encode(texts, prompt)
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
            # A prompt's last space may be part of the text's only token.
            start = min(unpooled, len(ids) - 1) if isinstance(item, str) else 0
            checked.append(Tokens(tuple(ids), pooling_start=start))
        return checked

    def check_output(self, dimensions: int | None, normalize: bool | None) -> None:
        if dimensions is not None and not 0 < dimensions <= self.dimensions:
            raise InvalidRequestError(
                f"dimensions must be from 1 to {self.dimensions}, not {dimensions}", "dimensions"
            )
        if normalize is False and self.normalized:
            problem = "normalize cannot be false: this model's last module normalizes"
            raise InvalidRequestError(problem, "normalize")

    def output(
        self, vector: Sequence[float], dimensions: int | None, normalize: bool | None
    ) -> "array[float]":
        values = array("f", vector[:dimensions])
        lost_its_norm = self.normalized and len(values) < len(vector)
        if (normalize or lost_its_norm) and (norm := math.hypot(*values)):
            return array("f", [value / norm for value in values])
        return values

    @property
    def _max_characters(self) -> int:
        return self.context * MAX_CHARACTERS_PER_TOKEN

    def _encode(self, texts: Sequence[str], prompt: str) -> Iterator[list[int]]:
        """Only what could fit is tokenized."""
        most = self._max_characters
        kept = slice(-most, None) if self.tokenizer.truncates_left else slice(most)
        for some in in_batches(prompt + text[kept] for text in texts):
            yield from self.tokenizer.encode_all(
                [t.lower() if self.lower_case else t for t in some]
            )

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
