"""An API dialect: its routes, and how it reads a body, frames a stream and shapes an error."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

from pydantic import BaseModel
from quart import Response, has_request_context, request, websocket
from werkzeug.datastructures import Headers

from tercet_server.api.common.fields import validated
from tercet_server.api.common.generation import GenerationRequest
from tercet_server.api.common.rendering import (
    SERVER_SENT_EVENTS,
    UNBUFFERED,
    Framing,
    Json,
    ResponseRenderer,
    json_response,
    next_events,
    unenforced_header,
)
from tercet_server.http.body import load_object
from tercet_server.http.errors import ApiError
from tercet_server.http.upload import Upload
from tercet_server.requests.scope import GenerationInput, RequestScope
from tercet_server.requests.stats import RequestStats

T = TypeVar("T")
Generating = TypeVar("Generating", bound=GenerationRequest)


def request_scope() -> RequestScope:
    """That of Quart's current request or WebSocket."""
    asgi = request.scope if has_request_context() else websocket.scope
    return cast(RequestScope, asgi.get("tercet.scope"))


class Generation(NamedTuple):
    """What a handler returns to have replies generated, and sent as they come or as a whole."""

    input: GenerationInput
    renderer: ResponseRenderer
    stream: bool


class Route(NamedTuple):
    method: str
    """An HTTP method, or `WS`, whose handler is a `ReplySocket` class."""
    path: str
    handler: Callable[..., Any]
    """It gets the validated `body` if there is one, the request's scope and the path's variables.
    It returns JSON, a `Response` or a `Generation`. Its docstring goes in OpenAPI."""
    body: type[BaseModel] | None = None
    parse: Callable[[Json], tuple[Any, ...]] | None = None
    """Turns the JSON into the handler's first arguments, if validating `body` is not enough."""
    in_batches: bool = False
    """Whether a line of `tercet batch` may name it."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Dialect:
    routes: Sequence[Route]
    paths: tuple[str, ...]
    """It answers every request whose path begins with one of these, even with a 401 or a 404."""
    shared_paths: Mapping[str, str] = field(default_factory=dict)
    """Paths that another API has too, each with the header that only this one's clients send."""
    read: Callable[[bytearray], Json] = load_object
    """Decodes an HTTP body or a WebSocket's message."""
    takes_forms: bool = False
    """Whether its bodies are multipart forms, which have files, in place of JSON."""
    framing: Framing = SERVER_SENT_EVENTS
    """For streams over HTTP. On a WebSocket, each event is a message."""
    error_body: Callable[[ApiError], Json] = lambda error: error.body

    def claims(self, path: str, headers: Headers) -> bool:
        shared = (start for start, header in self.shared_paths.items() if header in headers)
        return path.startswith((*self.paths, *shared))

    async def answer(self, route: Route, /, **variables: str) -> Any:
        """Serve the current request, which has matched this route."""
        if route.method == "WS":
            await route.handler(self).serve()
            return None
        scope, arguments = request_scope(), ()
        if body := route.body:
            parse = route.parse or (lambda value: (validated(body, value),))
            arguments = await self.parse_body(scope, parse)
        match await route.handler(*arguments, scope, **variables):
            case Generation(parsed, renderer, stream):
                scope.generate(parsed)
                if stream:
                    return await self._stream(scope, renderer)
                whole = await renderer.whole(await scope.collect())
                return json_response(whole, headers=unenforced_header(scope.stats))
            case Response() as response:
                return response
            case value:
                return json_response(value)

    async def parse_body(self, scope: RequestScope, parse: Callable[[Json], T]) -> T:
        """An HTTP request's, whatever its content type, or a WebSocket's message."""
        given, content_type = scope.body, request.content_type if self.takes_forms else ""

        def run() -> T:
            body = (
                given.form(content_type or "")
                if isinstance(given, Upload)
                else self.read(given.data)
            )
            if isinstance(model := body.get("model"), str):
                scope.stats.requested_model = model  # for the log, if the rest is refused
            return parse(body)

        return await scope.server.run_parser(len(scope.body), run)

    async def _stream(self, scope: RequestScope, renderer: ResponseRenderer) -> Response:
        content_type, frame, ping, end = self.framing

        # An async generator may never be started or closed, so this only reads, and owns nothing.
        async def texts(events: list[Json] | None) -> AsyncIterator[str]:
            try:
                while events is not None:
                    text = "".join(map(frame, events or renderer.keep_alive()))
                    yield text if events else ping + text
                    events = await next_events(scope, renderer.events)
                last = renderer.ending()
            except ApiError as error:  # several clients take a stream that just stops for a success
                last = renderer.failure(error, self.error_body(error))
            yield "".join(map(frame, last)) + end

        # The headers wait for the first event or ping, so that an early error has its own status.
        first = await next_events(scope, renderer.events)
        headers = UNBUFFERED | unenforced_header(scope.stats)
        return Response(texts(first), headers=headers, content_type=content_type)


def generating(
    path: str,
    body: type[Generating],
    renderer: Callable[[Generating, RequestStats], ResponseRenderer],
    summary: str,
) -> Route:
    """A route that only generates."""

    async def handler(
        request: Generating, parsed: GenerationInput, scope: RequestScope
    ) -> Generation:
        return Generation(parsed, renderer(request, scope.stats), request.stream)

    handler.__doc__ = summary
    return Route("POST", path, handler, body, body.parse, in_batches=True)
