"""The dialect of OpenAI's Responses API, and its routes over HTTP and a WebSocket."""

from collections import deque
from collections.abc import Iterable
from functools import partial

import trio
from quart import request as http_request

from tercet_server.api.common.dialect import Dialect, Generation, Route
from tercet_server.api.common.fields import validated
from tercet_server.api.common.rendering import NAMED_SERVER_SENT_EVENTS, Json, next_events
from tercet_server.api.common.websocket import Reply, ReplySocket, bad_id, is_id
from tercet_server.api.openai.responses.input_items import Page
from tercet_server.api.openai.responses.renderer import ResponsesRenderer
from tercet_server.api.openai.responses.request import ResponsesRequest
from tercet_server.http.errors import ApiError, api_error, unsupported
from tercet_server.requests.scope import GenerationInput, RequestScope
from tercet_server.requests.store import StoredResponse

StreamId = str | int | None


async def _prepare(
    request: ResponsesRequest, size: int, scope: RequestScope, socket: object = None
) -> tuple[GenerationInput, ResponsesRenderer]:
    """With `store: false`, a response is still kept for its own `socket`, while that is open."""
    store, tenant = scope.server.store, scope.key.tenant
    if request.previous_response_id:  # a 503 comes first, so that a proxy tries the next server
        scope.server.models.resolve(request.model, key=scope.key).model.engine_to_describe()
    size += request.recall(store, tenant, socket)
    scope.claim_bytes(size)  # a small request may continue a large conversation

    def keep(response: Json) -> None:
        if request.store or socket:
            owner = None if request.store else socket
            store.put(tenant, response["id"], request.to_stored(response), owner)

    def build() -> tuple[GenerationInput, ResponsesRenderer]:
        return request.to_input(), ResponsesRenderer(request, scope.stats, keep)

    return await scope.server.run_parser(size, build)


async def create(request: ResponsesRequest, scope: RequestScope) -> Generation:
    """OpenAI's Responses."""
    if not request.generate:
        raise unsupported("a response without a reply, outside a WebSocket,", "generate")
    parsed, renderer = await _prepare(request, len(scope.body), scope)
    return Generation(parsed, renderer, request.stream)


async def count_tokens(request: ResponsesRequest, scope: RequestScope) -> Json:
    """Count the tokens of a Responses request."""
    parsed, _ = await _prepare(request, len(scope.body), scope)
    async with scope.engine(parsed.common, parsed.params) as engine:
        count = await scope.count_tokens(parsed, engine)
    return {"object": "response.input_tokens", "input_tokens": count}


async def list_input_items(scope: RequestScope, key: str) -> bytes:
    """A page of the items that a stored response was given, earlier turns included."""
    page, stored = validated(Page, http_request.args.to_dict()), _find(scope, key)
    scope.claim_bytes(stored.size)
    return await scope.server.run_parser(stored.size, partial(page.of, key, stored))


async def retrieve(scope: RequestScope, key: str) -> bytes:
    """A stored response."""
    stored = _find(scope, key)
    if http_request.args.get("stream", "").lower() not in ("", "false", "0"):
        raise unsupported("streaming a stored response", "stream")
    return stored.response


async def delete(scope: RequestScope, key: str) -> Json:
    """Forget a stored response."""
    _find(scope, key)
    scope.server.store.remove(scope.key.tenant, key)
    return {"id": key, "object": "response.deleted", "deleted": True}


def _find(scope: RequestScope, key: str) -> StoredResponse:
    if stored := scope.server.store.get(scope.key.tenant, key):
        return stored
    raise ApiError(404, "not_found", f"{key!r:.100} has expired, or was never stored")


class ResponsesSocket(ReplySocket):
    """Requests with one `stream_id` run in order, and others at the same time."""

    def __init__(self, dialect: Dialect) -> None:
        super().__init__(dialect)
        self._streams: dict[StreamId, tuple[trio.Lock, deque[RequestScope]]] = {}

    async def serve(self) -> None:
        try:
            await super().serve()
        finally:
            self._server.store.remove_owned(self._caller.key.tenant, self)

    async def handle(self, message: Json, size: int) -> Reply | None:
        if (stream := message.get("stream_id")) is not None and not is_id(stream):
            raise bad_id("stream_id")
        match message.get("type"):
            case "response.create":
                return partial(self._reply, stream, message, size)
            case "response.cancel":
                named = message.get("response_id")
                for its_id, (_, [running, *_]) in self._streams.items():
                    if named == f"resp_{running.stats.id}" if named else its_id == stream:
                        running.stop("cancelled")
                return None
            case kind:
                raise unsupported(f"a message of the type {kind!r:.40}", "type")

    def refusal(self, error: ApiError, message: Json) -> Json:
        stream = message.get("stream_id")
        return _with_stream_id(stream if is_id(stream) else None, self._error(error))

    async def _reply(self, stream: StreamId, message: Json, size: int, scope: RequestScope) -> None:
        lock, queue = self._streams.setdefault(stream, (trio.Lock(), deque()))
        queue.append(scope)
        # Even parsing waits: an error has no id, and would be taken for the running response's.
        async with lock:
            try:
                last = await self._generate(stream, message, size, scope)
            except Exception as error:
                scope.stats.fail(refusal := api_error(error))
                last = [self._error(refusal)]
            await self._send_all(stream, last)
        queue.popleft()
        if not queue:
            del self._streams[stream]

    async def _generate(
        self, stream: StreamId, message: Json, size: int, scope: RequestScope
    ) -> Iterable[Json]:
        """Send the events, but return the last ones. By then the KV blocks are free."""
        request = await scope.server.run_parser(size, partial(validated, ResponsesRequest, message))
        parsed, renderer = await _prepare(request, size, scope, self)
        if request.generate:
            scope.generate(parsed)
            if await scope.wait_for_admission():  # the client needs its id to cancel it
                await self._send_all(stream, renderer.opening())
            while (events := await next_events(scope, renderer.events)) is not None:
                await self._send_all(stream, events or renderer.keep_alive())
        else:  # it only stores a conversation, for the next request to continue
            scope.accept(request.common)
            scope.stats.outcome = "completed"
        return renderer.ending()

    async def _send_all(self, stream: StreamId, events: Iterable[Json]) -> None:
        for event in events:
            await self.send(_with_stream_id(stream, event))

    def _error(self, error: ApiError) -> Json:
        return {"type": "error", "status": error.status, **self._dialect.error_body(error)}


def _with_stream_id(stream: StreamId, event: Json) -> Json:
    return event if stream is None else {**event, "stream_id": stream}


RESPONSES = Dialect(
    paths=("/v1/responses",),
    framing=NAMED_SERVER_SENT_EVENTS,
    routes=[
        Route("POST", "/v1/responses", create, ResponsesRequest, in_batches=True),
        Route("WS", "/v1/responses", ResponsesSocket),
        Route("POST", "/v1/responses/input_tokens", count_tokens, ResponsesRequest),
        Route("GET", "/v1/responses/<key>", retrieve),
        Route("GET", "/v1/responses/<key>/input_items", list_input_items),
        Route("DELETE", "/v1/responses/<key>", delete),
    ],
)
