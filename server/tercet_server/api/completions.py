"""`POST /v1/completions`."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, PlainValidator
from quart import Blueprint, Response

from tercet_engine import Logprob, Piece
from tercet_server.api.parsing import parse_request
from tercet_server.api.schema import MAX_LOGPROBS, GenerationRequest
from tercet_server.api.wire import Json, respond
from tercet_server.call import current_call
from tercet_server.generation import Job

blueprint = Blueprint("completions", __name__)


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (
        isinstance(value, list) and all(type(item) is int for item in value)
    )


def _as_prompts(value: Any) -> list[str | list[int]]:
    if _is_prompt(value):
        return [value]
    if isinstance(value, list) and all(map(_is_prompt, value)):
        return value
    raise ValueError("Input should be a string, a list of token ids, or a list of either")


def _false_as_none(value: Any) -> Any:
    return None if value is False else value  # the chat API's spelling


class CompletionRequest(GenerationRequest):
    prompt: Annotated[list[str | list[int]], PlainValidator(_as_prompts)]
    logprobs: Annotated[
        Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None, BeforeValidator(_false_as_none)
    ] = None

    def job(self) -> Job:
        return self._job(self.prompt, self.logprobs)


@blueprint.post("/v1/completions")
async def completions() -> Response:
    request, job = await parse_request(CompletionRequest)
    return await respond(request, current_call().generate(job), CompletionDialect(request))


class CompletionDialect:
    id_prefix: ClassVar = "cmpl-"
    whole_object: ClassVar = "text_completion"
    chunk_object: ClassVar = "text_completion"

    def __init__(self, request: CompletionRequest) -> None:
        self._token_ids = request.return_token_ids
        self._characters: Counter[int] = Counter()  # of each reply's tokens so far

    def whole(self, reply: Piece) -> Json:
        return {
            "index": reply.index,
            "text": reply.text,
            "logprobs": self._logprobs(reply) if reply.logprobs else None,
            **({"token_ids": reply.token_ids} if self._token_ids else {}),
            "finish_reason": reply.finish_reason,
            "stop_reason": reply.stop_reason,
        }

    def chunks(self, piece: Piece) -> Iterator[Json]:
        if piece.text or piece.logprobs or piece.finish_reason or self._token_ids:
            yield self.whole(piece)

    def _logprobs(self, piece: Piece) -> Json:
        offsets = []
        for token in piece.logprobs:
            offsets.append(self._characters[piece.index])
            # A character counts for the token that holds its first byte.
            self._characters[piece.index] += sum(byte & 0xC0 != 0x80 for byte in token.token)
        return {
            "tokens": [_name(token) for token in piece.logprobs],
            "token_logprobs": [token.logprob for token in piece.logprobs],
            "top_logprobs": [
                {_name(other): other.logprob for other in (*token.likeliest, token)}
                for token in piece.logprobs
            ],
            "text_offset": offsets,
        }


def _name(token: Logprob) -> str:
    """Names are keys here, so parts of characters must not all become U+FFFD."""
    try:
        return token.token.decode()
    except UnicodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.token)
