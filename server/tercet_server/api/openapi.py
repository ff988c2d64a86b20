"""Describes routes in OpenAPI, with the schemas of the models that check their bodies."""

import re
from collections.abc import Sequence
from importlib.metadata import version

from pydantic.json_schema import models_json_schema

from tercet_server.api.common.dialect import Route
from tercet_server.api.common.rendering import Json, encode

_VARIABLE = re.compile(r"<(?:\w+:)?(\w+)>")


def describe(routes: Sequence[Route]) -> bytes:
    """Of several routes with one method and path, it has the last."""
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
                content = {"application/json": {"schema": references[route.body, "validation"]}}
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
