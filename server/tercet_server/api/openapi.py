"""`GET /openapi.json`, made from the routes and from the models that check their bodies."""

import re
from importlib.metadata import version

import trio
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from quart import Blueprint, Quart, Response, current_app

from tercet_server.api.admin import LoadRequest
from tercet_server.api.anthropic.request import MessagesRequest
from tercet_server.api.common.rendering import Json, encode, json_response
from tercet_server.api.openai.chat import ChatRequest
from tercet_server.api.openai.completions import CompletionRequest
from tercet_server.api.openai.embeddings import EmbeddingRequest
from tercet_server.api.openai.responses.request import ResponsesRequest
from tercet_server.api.rerank import RerankRequest
from tercet_server.api.tokenize import DetokenizeRequest, TokenizeRequest

blueprint = Blueprint("openapi", __name__)

_BODIES: dict[str, type[BaseModel]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": MessagesRequest,
    "/v1/messages/count_tokens": MessagesRequest,
    "/v1/embeddings": EmbeddingRequest,
    **dict.fromkeys(["/v1/rerank", "/v2/rerank", "/rerank"], RerankRequest),
    "/tokenize": TokenizeRequest,
    "/detokenize": DetokenizeRequest,
    "/admin/models": LoadRequest,
}
_PARAMETER = re.compile(r"<(?:\w+:)?(\w+)>")


@blueprint.get("/openapi.json")
async def openapi() -> Response:
    """This description."""
    paths = _paths(current_app)
    return json_response(await trio.to_thread.run_sync(_document, paths))


def _document(paths: Json) -> bytes:
    references, definitions = models_json_schema(
        [(body, "validation") for body in dict.fromkeys(_BODIES.values())],
        ref_template="#/components/schemas/{model}",
    )
    for path, body in _BODIES.items():
        content = {"application/json": {"schema": references[body, "validation"]}}
        paths[path]["post"]["requestBody"] = {"required": True, "content": content}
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


def _paths(routes: Quart) -> Json:
    paths: Json = {}
    for rule in routes.url_map.iter_rules():
        if rule.websocket or rule.endpoint.startswith("ui."):
            continue
        [method] = (rule.methods or set()) - {"HEAD", "OPTIONS"}
        paths.setdefault(_PARAMETER.sub(r"{\1}", rule.rule), {})[method.lower()] = {
            "operationId": rule.endpoint.replace(".", "_"),
            "summary": routes.view_functions[rule.endpoint].__doc__,
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in _PARAMETER.findall(rule.rule)
            ],
            "responses": {
                "200": {"description": "The answer, or its events if `stream` is set."},
                "default": {"description": "An `error`, whose `message` names the cause."},
            },
        }
    return paths
