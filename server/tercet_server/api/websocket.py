"""`WS /v1/chat/ws`: many turns and many replies at once, on one socket."""

import json
from functools import partial
from typing import Any

import trio
from quart import Blueprint, websocket

from tercet_server.api.chat import ChatDialect
from tercet_server.api.messages import ChatRequest
from tercet_server.api.parsing import load_object, parse_beside, parse_job
from tercet_server.api.wire import Json, usage_json
from tercet_server.call import current_call
from tercet_server.errors import ApiError, api_error, invalid
from tercet_server.generation import Generation, Job
from tercet_server.record import Record
from tercet_server.service import Live, Service

MAX_REPLIES_A_SOCKET = 256
MAX_ID_LENGTH = 256
PROTOCOL = "tercet"
_GOING_AWAY = 1001

blueprint = Blueprint("websocket", __name__)

ReplyId = str | int


@blueprint.websocket("/v1/chat/ws")
async def chat_socket() -> None:
    # A browser that offers its key as a subprotocol needs one of its offers back.
    offered = PROTOCOL in websocket.requested_subprotocols
    await websocket.accept(subprotocol=PROTOCOL if offered else None)
    await _Conversation(current_call().service).run()


class _Conversation:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._generations: dict[ReplyId, Generation] = {}
        self._replies: Live[Record] = Live()

    async def run(self) -> None:
        """Until the socket closes, which cancels this, or the server has drained."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._receive, nursery)
            await self._service.draining.wait()
            await self._replies.wait_until_empty()
            await websocket.close(_GOING_AWAY, "the server is shutting down")
            nursery.cancel_scope.cancel()

    async def _receive(self, nursery: trio.Nursery) -> None:
        # One message at a time, so that a cancel always finds the chat that came before it.
        while True:
            await self._handle(await websocket.receive() or "", nursery)

    async def _handle(self, data: str | bytes, nursery: trio.Nursery) -> None:
        reply_id = None
        try:
            message = await parse_beside(data, partial(load_object, data))
            kind, named = _read_heading(message)
            live = self._generations.get(named)
            if kind == "cancel":
                if live:
                    live.stop("cancelled")
                return
            if live:  # an error under this id would seem to end the reply that has it
                raise invalid(f"id: {named!r} names a reply that has not ended", "id")
            reply_id = named
            if kind != "chat":
                raise invalid("type: Input should be 'chat' or 'cancel'", "type")
            if len(self._replies) >= MAX_REPLIES_A_SOCKET:
                limit = f"a socket may carry at most {MAX_REPLIES_A_SOCKET} replies at once"
                raise ApiError(429, "overloaded", limit)
            request, job = await parse_beside(data, partial(parse_job, ChatRequest, message))
        except Exception as error:
            with self._service.request(websocket.path) as record:
                record.fail(refusal := api_error(error))
                await _send({"type": "error", "id": reply_id, **refusal.body})
        else:
            await nursery.start(self._reply, reply_id, job, ChatDialect(request))

    async def _reply(
        self, reply_id: ReplyId, job: Job, dialect: ChatDialect, task_status: trio.TaskStatus[None]
    ) -> None:
        with self._service.request(websocket.path) as record, self._replies.holding(record):
            async with trio.open_nursery() as nursery:
                generation = self._service.generate(job, nursery, record)
                self._generations[reply_id] = generation
                task_status.started()
                try:
                    ending = await _relay(reply_id, generation, dialect)
                except ApiError as error:
                    ending = {"type": "error", "id": reply_id, **error.body}
            del self._generations[reply_id]
            await _send(ending)


def _read_heading(message: Json) -> tuple[Any, ReplyId]:
    """A message's type and id."""
    reply_id = message.get("id")
    if not isinstance(reply_id, str | int) or len(str(reply_id)) > MAX_ID_LENGTH:
        raise invalid(f"id: Input should be a string of at most {MAX_ID_LENGTH} characters", "id")
    return message.get("type"), reply_id


async def _relay(reply_id: ReplyId, generation: Generation, dialect: ChatDialect) -> Json:
    """Send the deltas, and return the `done` message."""
    endings: list[Json] = [{"finish_reason": "cancelled", "stop_reason": None}] * generation.replies
    async for piece in generation:
        for chunk in dialect.chunks(piece):
            if chunk["delta"]:
                fields = {name: value for name, value in chunk.items() if value is not None}
                await _send({"type": "delta", "id": reply_id, **fields})
        ending = (piece.finish_reason, piece.stop_reason)
        if piece.finish_reason and ending != ("length", "cancelled"):
            endings[piece.index] = {"finish_reason": ending[0], "stop_reason": ending[1]}
    done = {"type": "done", "id": reply_id, **endings[0], "usage": usage_json(generation.usage)}
    if len(endings) > 1:
        done["choices"] = [{"index": index, **ending} for index, ending in enumerate(endings)]
    return done


async def _send(message: Json) -> None:
    await websocket.send(json.dumps(message, separators=(",", ":")))
