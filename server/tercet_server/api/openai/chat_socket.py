"""`WS /v1/chat/ws`: many turns and many replies at once, on one socket."""

from collections.abc import Iterator
from functools import partial

from tercet_engine import Piece
from tercet_server.api.common.dialect import Dialect
from tercet_server.api.common.rendering import Json, next_events, unenforced
from tercet_server.api.common.websocket import Reply, ReplySocket, bad_id, is_id
from tercet_server.api.openai.chat import ChatRenderer, ChatRequest
from tercet_server.api.openai.choices import usage_json
from tercet_server.http.errors import ApiError, invalid
from tercet_server.requests.scope import GenerationInput, RequestScope

ReplyId = str | int


class ChatSocket(ReplySocket):
    def __init__(self, dialect: Dialect) -> None:
        super().__init__(dialect)
        self._by_id: dict[ReplyId, RequestScope] = {}

    async def handle(self, message: Json, size: int) -> Reply | None:
        if not is_id(message.get("id")):
            raise bad_id("id")
        reply_id, kind = message["id"], message.get("type")
        live = self._by_id.get(reply_id)
        if kind == "cancel":
            if live:
                live.stop("cancelled")
        elif live:
            raise invalid(f"id: {reply_id!r} names a reply that has not ended", "id")
        elif kind != "chat":
            raise invalid("type: Input should be 'chat' or 'cancel'", "type")
        else:
            parse = partial(ChatRequest.parse, message)
            request, parsed = await self._server.run_parser(size, parse)
            return partial(self._reply, reply_id, request, parsed)
        return None

    def refusal(self, error: ApiError, message: Json) -> Json:
        # Under the id of a live reply, an error would seem to end that reply.
        return self._error(None if error.param == "id" else message.get("id"), error)

    def _error(self, reply_id: ReplyId | None, error: ApiError) -> Json:
        return {"type": "error", "id": reply_id, **self._dialect.error_body(error)}

    async def _reply(
        self, reply_id: ReplyId, request: ChatRequest, parsed: GenerationInput, scope: RequestScope
    ) -> None:
        self._by_id[reply_id] = scope
        scope.generate(parsed)
        try:
            ending = await self._relay(reply_id, scope, ChatRenderer(request, scope.stats))
        except ApiError as error:
            ending = self._error(reply_id, error)
        del self._by_id[reply_id]
        await self.send(ending)

    async def _relay(self, reply_id: ReplyId, scope: RequestScope, renderer: ChatRenderer) -> Json:
        """Send the deltas, and return the `done` message."""
        cancelled: Json = {"finish_reason": "cancelled", "stop_reason": None}
        endings = [cancelled] * scope.reply_count

        def deltas(piece: Piece) -> Iterator[Json]:
            for chunk in renderer.chunks(piece):
                if chunk["delta"]:
                    fields = {name: value for name, value in chunk.items() if value is not None}
                    yield {"type": "delta", "id": reply_id, **fields, **renderer.seed()}
            if piece.finish_reason:
                is_cancelled = (piece.finish_reason, piece.stop_reason) == ("length", "cancelled")
                ending = renderer.ending_of(piece)
                endings[piece.index] = ending | cancelled if is_cancelled else ending

        empty = {"type": "delta", "id": reply_id, "index": 0, "delta": {"content": ""}}
        while (events := await next_events(scope, deltas)) is not None:
            for event in events or [empty]:
                await self.send(event)
        usage = usage_json(scope.stats.usage)
        done = {"type": "done", "id": reply_id, **endings[0], "usage": usage}
        done |= unenforced(scope.stats)
        if len(endings) > 1:
            done["choices"] = [{"index": index, **ending} for index, ending in enumerate(endings)]
        return done
