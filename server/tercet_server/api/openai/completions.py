"""`POST /v1/completions`."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tercet_engine import MAX_LOGPROBS, Infill, Logprob, Piece, Prompt
from tercet_server.api.common.fields import Prompts
from tercet_server.api.common.rendering import Json
from tercet_server.api.openai.choices import ChoicesRenderer, ChoicesRequest, id_as_name
from tercet_server.http.errors import unsupported
from tercet_server.requests.scope import GenerationInput
from tercet_server.requests.stats import RequestStats


def _false_as_none(value: Any) -> Any:
    return None if value is False else value  # some clients send the chat API's boolean


class CompletionRequest(ChoicesRequest):
    refused = {
        "tools": ("tool calling in a text completion", ()),
        "tool_choice": ("tool calling in a text completion", ("none", "auto")),
    }

    prompt: Prompts
    suffix: str | None = None
    logprobs: Annotated[
        Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None, BeforeValidator(_false_as_none)
    ] = None

    def to_input(self) -> GenerationInput:
        prompts = [*map(self._with_suffix, self.prompt)]
        return self._to_input(prompts, logprobs=self.logprobs, echo=self.echo)

    def _with_suffix(self, prompt: str | list[int]) -> Prompt:
        if not self.suffix:
            return prompt
        if not isinstance(prompt, str):
            raise unsupported("a suffix after a prompt of token ids", "suffix")
        return Infill(prompt, self.suffix)


class CompletionRenderer(ChoicesRenderer):
    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, request: CompletionRequest, stats: RequestStats) -> None:
        super().__init__(request, stats)
        self._echo = request.echo
        self._name = id_as_name if request.return_tokens_as_token_ids else _name
        self._openings: dict[int, bytes] = {}  # of each echoed prompt
        self._characters: Counter[int] = Counter()  # of each reply's tokens so far

    def choice(self, reply: Piece) -> Json:
        if resumed := self._take_resumed():
            for token in resumed.logprobs:
                self._offset(resumed, token.token)
        prompt = {} if reply.index in self._begun else self._prompt_token_ids(reply.index)
        self._begun.add(reply.index)
        return {
            "index": reply.index,
            "text": reply.text,
            "logprobs": self._logprobs(reply) if reply.logprobs else None,
            **({"token_ids": reply.token_ids} if self._token_ids else {}),
            **prompt,
            **({"held_back": {"text": reply.held_back.text}} if reply.held_back else {}),
            "finish_reason": reply.finish_reason,
            "stop_reason": reply.stop_reason,
        }

    def chunks(self, piece: Piece) -> Iterator[Json]:
        if piece.text or piece.logprobs or piece.finish_reason or self._token_ids:
            yield self.choice(piece)

    def _logprobs(self, piece: Piece) -> Json:
        # Nothing predicts the first token of an echoed prompt.
        known = [None if math.isnan(token.logprob) else token for token in piece.logprobs]
        return {
            "tokens": [self._name(token) for token in piece.logprobs],
            "token_logprobs": [token and token.logprob for token in known],
            "top_logprobs": [
                token and {self._name(other): other.logprob for other in (*token.likeliest, token)}
                for token in known
            ],
            "text_offset": [self._offset(piece, token.token) for token in piece.logprobs],
        }

    def _offset(self, piece: Piece, token: bytes) -> int:
        offset = self._characters[piece.index]
        if self._echo and not offset:
            # A tokenizer may put a special token, or a space, before what it was given.
            opening = self._openings.setdefault(piece.index, piece.text[:256].encode())
            token = next(t for t in (token, token[1:], b"") if opening.startswith(t))
        # A character counts for the token that holds its first byte.
        self._characters[piece.index] += sum(byte & 0xC0 != 0x80 for byte in token)
        return offset


def _name(token: Logprob) -> str:
    """Tokens are JSON keys here, so partial characters must not all become U+FFFD."""
    try:
        return token.token.decode()
    except UnicodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.token)
