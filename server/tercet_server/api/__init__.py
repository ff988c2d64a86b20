"""The routes. Each API parses its request into a `GenerationInput`, and renders a `Generation`."""

from quart import Response, current_app
from quart_trio import QuartTrio
from werkzeug.exceptions import MethodNotAllowed, NotFound
from werkzeug.routing import WebsocketMismatch

from tercet_server.api import admin, openapi, status
from tercet_server.api import tokenize as tokens
from tercet_server.api.anthropic import routes as anthropic
from tercet_server.api.common.rendering import json_response
from tercet_server.api.common.state import current_call
from tercet_server.api.openai import chat, chat_socket, completions, embeddings
from tercet_server.api.openai.responses import routes as responses
from tercet_server.api.openai.responses import socket as responses_socket
from tercet_server.http.errors import api_error
from tercet_server.ui import routes as ui


def create_routes() -> QuartTrio:
    routes = QuartTrio(__name__, static_folder=None)
    routes.config["RESPONSE_TIMEOUT"] = None  # it would cut a stream without a word
    generating = chat, chat_socket, completions, responses, responses_socket, anthropic
    for module in *generating, embeddings, tokens, status, admin, openapi, ui:
        routes.register_blueprint(module.blueprint)
    routes.register_error_handler(Exception, _answer_error)
    return routes


async def _answer_error(error: Exception) -> Response:
    headers = {}
    if isinstance(error, NotFound):
        paths = (rule.rule for rule in current_app.url_map.iter_rules() if "<" not in rule.rule)
        served = ", ".join(path for path in dict.fromkeys(paths) if not path.startswith("/ui/"))
        error.description = f"this route is not supported; the routes are {served}"
    elif isinstance(error, WebsocketMismatch):
        error.description = (
            "/v1/chat/ws takes a WebSocket, /v1/responses also a POST, and the rest plain HTTP"
        )
    elif isinstance(error, MethodNotAllowed):
        headers["allow"] = ", ".join(sorted(error.valid_methods or ()))
        error.description = f"this route takes {headers['allow']}"
    answer = api_error(error)
    call = current_call()
    call.record.fail(answer)
    return json_response(answer.body_for(call.path), answer.status, answer.headers | headers)
