"""The APIs that the server speaks, and their description. A new one is registered in `DIALECTS`."""

import re
from collections.abc import Sequence
from importlib.metadata import version

import trio
from pydantic.json_schema import models_json_schema

from tercet_server.api import admin, rerank, status, tokenize
from tercet_server.api.anthropic.routes import ANTHROPIC
from tercet_server.api.common.dialect import Dialect, Route
from tercet_server.api.common.rendering import Json, encode
from tercet_server.api.ollama.routes import OLLAMA
from tercet_server.api.openai.audio import AUDIO
from tercet_server.api.openai.responses.routes import RESPONSES
from tercet_server.api.openai.routes import OPENAI
from tercet_server.requests.scope import RequestScope

_VARIABLE = re.compile(r"<(?:\w+:)?(\w+)>")


def all_routes() -> list[Route]:
    return [route for dialect in DIALECTS for route in dialect.routes]


async def _openapi(_: RequestScope) -> bytes:
    """This description."""
    return await trio.to_thread.run_sync(_describe, all_routes())


def _describe(routes: Sequence[Route]) -> bytes:
    """In OpenAPI. Of several routes with one method and path, it has the last."""
    references, definitions = models_json_schema(
        [(body, "validation") for body in dict.fromkeys(route.body for route in routes) if body],
        ref_template="#/components/schemas/{model}",
    )
    paths: Json = {}
    for route in routes:
        if route.method != "WS":
            path, method = _VARIABLE.sub(r"{\1}", route.path), route.method.lower()
            paths.setdefault(path, {})[method] = operation = _operation(route)
            operation["operationId"] = "_".join([method, *re.findall(r"\w+", path)])
            if route.body:
                kind = "multipart/form-data" if route in AUDIO.routes else "application/json"
                content = {kind: {"schema": references[route.body, "validation"]}}
                operation["requestBody"] = {"required": True, "content": content}
    schemes = {"key": {"type": "http", "scheme": "bearer"}}
    return encode(
        {
            "openapi": "3.1.0",
            "info": {"title": "Tercet", "version": version("tercet")},
            "paths": paths,
            "components": {"schemas": definitions["$defs"], "securitySchemes": schemes},
            "security": [{}, {"key": []}],
        }
    )


def _operation(route: Route) -> Json:
    return {
        "summary": route.handler.__doc__,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in _VARIABLE.findall(route.path)
        ],
        "responses": {
            "200": {"description": "The answer, or its events if `stream` is set."},
            "default": {"description": "An `error`, whose `message` names the cause."},
        },
    }


TERCET = Dialect(
    paths=("/",),
    routes=[
        *(route for module in (rerank, tokenize, status, admin) for route in module.ROUTES),
        Route("GET", "/openapi.json", _openapi),
    ],
)
"""The server's own routes, and every path that no other dialect claims."""

DIALECTS = [ANTHROPIC, RESPONSES, AUDIO, OPENAI, OLLAMA, TERCET]
"""A request goes to the first that claims it."""
