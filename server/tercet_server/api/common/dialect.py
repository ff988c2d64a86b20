"""An API dialect: its routes, and how it reads a body, frames a stream and shapes an error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel
from quart import Response
from werkzeug.datastructures import Headers

from tercet_server.api.common.framing import SERVER_SENT_EVENTS, Framing
from tercet_server.api.common.parsing import (
    Generating,
    load_object,
    parse_generation,
    run_parser,
    validated,
)
from tercet_server.api.common.rendering import (
    Json,
    ResponseRenderer,
    json_response,
    streamed_response,
    whole_response,
)
from tercet_server.api.common.state import request_scope
from tercet_server.http.errors import ApiError
from tercet_server.requests.scope import GenerationInput, RequestScope
from tercet_server.requests.stats import RequestStats

T = TypeVar("T")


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
    """It gets the parsed body and the request's scope if there is a `body`, and the path's
    variables. It returns JSON, a `Response` or a `Generation`. Its docstring goes in OpenAPI."""
    body: type[BaseModel] | None = None
    parse: Callable[[Json], object] | None = None
    """In place of validating `body`, for other work that a large one would be slow to do."""
    in_batches: bool = False
    """Whether a line of `tercet batch` may name it."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Dialect:
    routes: Sequence[Route]
    claims: Callable[[str, Headers], bool]
    """Whether a request with this path is its to answer, even with a 401 or a 404."""
    read: Callable[[bytearray], Json] = load_object
    """Decodes an HTTP body or a WebSocket's message."""
    framing: Framing = SERVER_SENT_EVENTS
    """For streams over HTTP. On a WebSocket, each event is a message."""
    error_body: Callable[[ApiError], Json] = lambda error: error.body

    async def answer(self, route: Route, /, **variables: str) -> Any:
        """Serve the current request, which has matched this route."""
        if route.method == "WS":
            await route.handler(self).serve()
            return None
        scope, arguments = request_scope(), []
        if route.body:
            arguments = [
                await self.parse_body(route.parse or partial(validated, route.body)),
                scope,
            ]
        match await route.handler(*arguments, **variables):
            case Generation(parsed, renderer, stream):
                scope.generate(parsed)
                if stream:
                    return await streamed_response(scope, renderer, self.framing, self.error_body)
                return await whole_response(scope, renderer)
            case Response() as response:
                return response
            case value:
                return json_response(value)

    async def parse_body(self, parse: Callable[[Json], T]) -> T:
        """The current HTTP request's, whatever its content type."""
        data = request_scope().body.data
        return await run_parser(len(data), lambda: parse(self.read(data)))


def generating(
    path: str,
    body: type[Generating],
    renderer: Callable[[Generating, RequestStats], ResponseRenderer],
    summary: str,
) -> Route:
    """A route that only generates."""

    async def handler(asked: tuple[Generating, GenerationInput], scope: RequestScope) -> Generation:
        request, parsed = asked
        return Generation(parsed, renderer(request, scope.stats), request.stream)

    handler.__doc__ = summary
    return Route("POST", path, handler, body, partial(parse_generation, body), in_batches=True)
