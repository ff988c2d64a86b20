"""What chat and text completions share: an envelope of choices, and usage."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import trio

from tercet_engine import Logprob, Piece, Usage
from tercet_server.api.common.generation import GenerationRequest
from tercet_server.api.common.rendering import Json, ResponseRenderer, encode_with_list, unenforced
from tercet_server.requests.stats import RequestStats


class ChoicesRequest(GenerationRequest):
    echo: bool = False
    return_tokens_as_token_ids: bool = False


class ChoicesRenderer(ResponseRenderer):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: ChoicesRequest, stats: RequestStats) -> None:
        self._options = request.stream_options
        self._token_ids = request.return_token_ids
        self._stats = stats
        self._begun: set[int] = set()  # the replies that have had a piece
        self._has_sent_chunk = False
        self._has_caught_up = not request.resume_token_ids

    @abstractmethod
    def choice(self, reply: Piece) -> Json: ...

    @abstractmethod
    def chunks(self, piece: Piece) -> Iterable[Json]:
        """The choices of the chunks that this piece makes, if it makes any."""

    async def whole(self, replies: Sequence[Piece]) -> bytes:
        envelope = self._envelope(self.whole_object, usage=True) | self._once()
        # With logprobs a reply can run to many megabytes.
        choices = map(self.choice, replies)
        return await trio.to_thread.run_sync(encode_with_list, envelope, "choices", choices)

    def events(self, piece: Piece) -> Iterator[Json]:
        envelope = self._envelope(self.chunk_object, usage=self._options.continuous_usage_stats)
        for choice in self.chunks(piece):
            once = {} if self._has_sent_chunk else self._once()
            self._has_sent_chunk = True
            yield {**envelope, **once, "choices": [choice]}

    def seed(self) -> Json:
        """With the token ids, it is all that a client needs to resume its reply."""
        stream = self._stats.stream
        seed = stream.seed if stream and self._token_ids else None
        return {} if seed is None else {"seed": seed}

    def ending(self) -> Iterator[Json]:
        if self._options.include_usage:
            yield {**self._envelope(self.chunk_object, usage=True), "choices": []}

    def _once(self) -> Json:
        """The fields of a response that a stream has only in its first chunk."""
        return unenforced(self._stats)

    def _prompt_token_ids(self, index: int) -> Json:
        stream = self._stats.stream if self._token_ids else None
        return {"prompt_token_ids": stream.prompt_token_ids(index)} if stream else {}

    def _take_resumed(self) -> Piece | None:
        """Once: what the client of a resumed reply already has, to count on from there."""
        if self._has_caught_up or not self._stats.stream:
            return None
        self._has_caught_up = True
        return self._stats.stream.resumed

    def _envelope(self, kind: str, *, usage: bool) -> Json:
        stats = self._stats
        return {
            "id": self.id_prefix + stats.id,
            "object": kind,
            "created": stats.created,
            "model": stats.model,
            **self.seed(),
            **({"usage": usage_json(stats.usage)} if usage else {}),
        }


def id_as_name(token: Logprob) -> str:
    return f"token_id:{token.token_id}"


def usage_json(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
