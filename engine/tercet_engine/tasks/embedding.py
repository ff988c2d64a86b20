"""The task of an embedder: it tokenizes and checks texts, and gives a vector for each."""

import math
from array import array
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tercet_engine.checkpoints.saved_prompts import SavedPrompts
from tercet_engine.inputs.limits import MAX_CHARACTERS_PER_TOKEN, check_ids, too_long
from tercet_engine.inputs.tokenizer import in_batches
from tercet_engine.runtime.lease import OpenLease
from tercet_engine.tasks.batching import EncoderBatcher
from tercet_engine.tasks.task import Job, Task
from tercet_engine.types.client import Client
from tercet_engine.types.encoding import Tokens
from tercet_engine.types.errors import InvalidRequestError


class EmbedCall(NamedTuple):
    """See `Engine.embed`."""

    inputs: Sequence[str | Sequence[int]]
    prompt_name: str | None
    input_type: str | None
    dimensions: int | None
    normalize: bool | None
    truncate: int | bool | None


@dataclass(frozen=True, slots=True)
class Embeddings:
    vectors: Sequence["array[float]"]
    """One float32 array for each input."""
    prompt_tokens: int


@dataclass(frozen=True, kw_only=True)
class Embedding(Task[EmbedCall, Embeddings]):
    capability, does, do = "embeddings", "makes embeddings", "make embeddings"

    batcher: EncoderBatcher
    dimensions: int
    normalized: bool
    prompts: SavedPrompts
    include_prompt: bool
    """Whether the prompt's tokens are pooled with the text's."""
    lower_case: bool
    truncates: bool
    """For a call that does not say."""

    async def prepare(self, call: EmbedCall, adapter: int, client: Client) -> Job[Embeddings]:
        if call.dimensions is not None and not 0 < call.dimensions <= self.dimensions:
            problem = f"dimensions must be from 1 to {self.dimensions}, not {call.dimensions}"
            raise InvalidRequestError(problem, "dimensions")
        if call.normalize is False and self.normalized:
            problem = "normalize cannot be false: this model's last module normalizes"
            raise InvalidRequestError(problem, "normalize")
        inputs = await self.inputs.in_thread(lambda: self._tokenize(call), call.inputs)
        tokens = sum(len(each.token_ids) for each in inputs)

        @asynccontextmanager
        async def run(open_lease: OpenLease) -> AsyncIterator[Embeddings]:
            vectors = await self.batcher.encode(inputs, client, open_lease)
            yield Embeddings([self._output(vector, call) for vector in vectors], tokens)

        return Job(tokens, run)

    def _tokenize(self, call: EmbedCall) -> list[Tokens]:
        """This blocks."""
        inputs, prompt_name, input_type, _, _, asked = call
        asked = self.truncates if asked is None else asked
        keep = self.inputs.context if asked is True else None if asked is False else asked
        tokenizer = self.inputs.tokenizer
        if isinstance(inputs, str) or not inputs:
            raise InvalidRequestError("input must hold at least one text", "input")
        prompt = self.prompts.choose(prompt_name, input_type)
        texts = [text for text in inputs if isinstance(text, str)]
        if prompt and (prompt_name or input_type) and len(texts) < len(inputs):
            raise InvalidRequestError("input must be text, to have a prompt put before it", "input")
        before, after = tokenizer.bos_and_eos()
        [empty] = self._encode([""], prompt)
        if keep is not None and keep <= len(empty):
            raise InvalidRequestError(f"a cut to {keep} tokens leaves none of the text", "truncate")
        unpooled = 0
        if prompt and not self.include_prompt:
            # As sentence-transformers counts them: all but a last special token.
            unpooled = len(empty) - (tokenizer.decode(empty[-1:]) in tokenizer.special_texts)
        encoded = self._encode(texts, prompt)
        checked = []
        for index, item in enumerate(inputs):
            ids = next(encoded) if isinstance(item, str) else self._check_ids(item, before, after)
            if keep is not None and len(ids) > (limit := min(keep, self.inputs.context)):
                if tokenizer.truncates_left:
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

    def _output(self, vector: Sequence[float], call: EmbedCall) -> "array[float]":
        values = array("f", vector[: call.dimensions])
        lost_its_norm = self.normalized and len(values) < len(vector)
        if (call.normalize or lost_its_norm) and (norm := math.hypot(*values)):
            return array("f", [value / norm for value in values])
        return values

    @property
    def _max_characters(self) -> int:
        return self.inputs.context * MAX_CHARACTERS_PER_TOKEN

    def _encode(self, texts: Sequence[str], prompt: str) -> Iterator[list[int]]:
        """Only what could fit is tokenized."""
        tokenizer, most = self.inputs.tokenizer, self._max_characters
        kept = slice(-most, None) if tokenizer.truncates_left else slice(most)
        for some in in_batches(prompt + text[kept] for text in texts):
            yield from tokenizer.encode_all([t.lower() if self.lower_case else t for t in some])

    def _check_ids(self, item: Sequence[int], before: list[int], after: list[int]) -> list[int]:
        """Token ids from another model's tokenizer would silently give a meaningless vector."""
        ids = list(item)
        if ids[: len(before)] != before or ids[len(ids) - len(after) :] != after:
            raise InvalidRequestError(
                "input holds token ids that are not this model's: they lack its special tokens. "
                "Send text; in LangChain, set check_embedding_ctx_length=False",
                "input",
            )
        check_ids(ids, self.inputs.vocabulary, "input")
        return ids

    def _check_length(self, tokens: int, name: str) -> None:
        if not tokens:
            raise InvalidRequestError(f"{name} has no tokens", "input")
        if tokens > self.inputs.context:
            advice = (
                " Split the text, or have it cut: with truncate_prompt_tokens in the request, "
                "or --truncate-inputs on the server."
            )
            problem = f"{name} has {tokens} tokens or more, which"
            raise too_long(problem, self.inputs.context, "input", advice, tokens)
