"""`POST /v1/chat/completions`."""

from collections.abc import Iterator
from typing import ClassVar

from quart import Blueprint, Response

from tercet_engine import Logprob, Piece
from tercet_server.api.messages import ChatRequest
from tercet_server.api.parsing import parse_request
from tercet_server.api.wire import Json, respond
from tercet_server.call import current_call

blueprint = Blueprint("chat", __name__)


@blueprint.post("/v1/chat/completions")
async def chat_completions() -> Response:
    request, job = await parse_request(ChatRequest)
    return await respond(request, current_call().generate(job), ChatDialect(request))


class ChatDialect:
    id_prefix: ClassVar = "chatcmpl-"
    whole_object: ClassVar = "chat.completion"
    chunk_object: ClassVar = "chat.completion.chunk"

    def __init__(self, request: ChatRequest) -> None:
        self._token_ids = request.return_token_ids
        self._begun: set[int] = set()

    def whole(self, reply: Piece) -> Json:
        return {
            "index": reply.index,
            "message": {"role": "assistant", "content": reply.text, "refusal": None},
            **self._tokens(reply),
            "finish_reason": reply.finish_reason,
            "stop_reason": reply.stop_reason,
        }

    def chunks(self, piece: Piece) -> Iterator[Json]:
        choice = {"index": piece.index, "delta": {}, "logprobs": None, "finish_reason": None}
        if piece.index not in self._begun:
            self._begun.add(piece.index)
            yield {**choice, "delta": {"role": "assistant", "content": ""}}
        if piece.text or piece.logprobs or (self._token_ids and piece.token_ids):
            yield {**choice, "delta": {"content": piece.text}, **self._tokens(piece)}
        # In a chunk of its own, as some clients stop reading when they see it.
        if piece.finish_reason:
            yield {**choice, "finish_reason": piece.finish_reason, "stop_reason": piece.stop_reason}

    def _tokens(self, piece: Piece) -> Json:
        content = [
            {**_entry(token), "top_logprobs": [_entry(other) for other in token.likeliest]}
            for token in piece.logprobs
        ]
        return {
            "logprobs": {"content": content, "refusal": None} if content else None,
            **({"token_ids": piece.token_ids} if self._token_ids else {}),
        }


def _entry(token: Logprob) -> Json:
    return {
        "token": token.token.decode(errors="replace"),
        "logprob": token.logprob,
        "bytes": list(token.token),
    }
