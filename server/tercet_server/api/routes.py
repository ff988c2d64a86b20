"""The Quart application that holds every API's routes, and answers their errors."""

from quart import Blueprint, Response, current_app
from quart_trio import QuartTrio
from werkzeug.exceptions import MethodNotAllowed, NotFound
from werkzeug.routing import WebsocketMismatch

from tercet_server.api import admin, openapi, status, tokenize
from tercet_server.api.anthropic import routes as anthropic
from tercet_server.api.common.rendering import json_response
from tercet_server.api.common.state import current
from tercet_server.api.openai import chat, chat_socket, completions, embeddings
from tercet_server.api.openai.responses import routes as responses
from tercet_server.api.openai.responses import socket as responses_socket
from tercet_server.http.errors import api_error


def create_routes(*more: Blueprint) -> QuartTrio:
    routes = QuartTrio(__name__, static_folder=None)
    routes.config["RESPONSE_TIMEOUT"] = None  # it would silently cut a long stream
    generating = chat, chat_socket, completions, responses, responses_socket, anthropic
    for module in *generating, embeddings, tokenize, status, admin, openapi:
        routes.register_blueprint(module.blueprint)
    for blueprint in more:
        routes.register_blueprint(blueprint)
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
    stats = current().scope.stats
    stats.fail(answer)
    return json_response(answer.body_for(stats.route), answer.status, answer.headers | headers)
