"""The routes. Each API parses its request into a `Job`, and renders a `Generation`."""

from quart import Response, current_app
from quart_trio import QuartTrio
from werkzeug.exceptions import MethodNotAllowed, NotFound
from werkzeug.routing import WebsocketMismatch

from tercet_server.api import chat, completions, status, websocket
from tercet_server.api.wire import json_response
from tercet_server.call import current_call
from tercet_server.errors import api_error


def create_routes() -> QuartTrio:
    routes = QuartTrio(__name__, static_folder=None)
    routes.config["RESPONSE_TIMEOUT"] = None  # it would cut a stream without a word
    for module in chat, completions, status, websocket:
        routes.register_blueprint(module.blueprint)
    routes.register_error_handler(Exception, _answer_error)
    return routes


async def _answer_error(error: Exception) -> Response:
    headers = {}
    if isinstance(error, NotFound):
        served = ", ".join(
            rule.rule for rule in current_app.url_map.iter_rules() if "<" not in rule.rule
        )
        error.description = f"this route is not supported; the routes are {served}"
    elif isinstance(error, WebsocketMismatch):
        error.description = "/v1/chat/ws takes a WebSocket, and the other routes plain HTTP"
    elif isinstance(error, MethodNotAllowed):
        headers["allow"] = ", ".join(sorted(error.valid_methods or ()))
        error.description = f"this route takes {headers['allow']}"
    answer = api_error(error)
    current_call().record.fail(answer)
    return json_response(answer.body, answer.status, answer.headers | headers)
