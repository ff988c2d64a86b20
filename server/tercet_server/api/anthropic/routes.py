"""Anthropic's dialect: its routes, its model cards and its errors."""

from datetime import UTC, datetime

from tercet_server.api.anthropic.renderer import MessagesRenderer
from tercet_server.api.anthropic.request import MessagesRequest
from tercet_server.api.common.dialect import Dialect, Route, generating
from tercet_server.api.common.rendering import NAMED_SERVER_SENT_EVENTS, Json
from tercet_server.http.errors import ApiError
from tercet_server.models.manager import ServedName
from tercet_server.requests.scope import GenerationInput, RequestScope

_COUNT_PATH = "/v1/messages/count_tokens"
_ERROR_TYPES = {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}


async def count_tokens(_: MessagesRequest, parsed: GenerationInput, scope: RequestScope) -> Json:
    """Count the tokens of a Messages request."""
    async with scope.engine(parsed.common) as engine:
        return {"input_tokens": await scope.count_tokens(parsed, engine)}


async def list_models(scope: RequestScope) -> Json:
    cards = [*map(_card, scope.server.models.listed(scope.key))]
    ids = [card["id"] for card in cards] or [None]
    page = {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}
    return {"object": "list", "data": cards, **page}


async def get_model(scope: RequestScope, name: str) -> Json:
    return _card(scope.server.models.resolve(name, key=scope.key))


def _card(served: ServedName) -> Json:
    engine = served.model.engine_to_describe()
    return {
        "id": served.id,
        "type": "model",
        "display_name": served.id,
        "created_at": datetime.fromtimestamp(served.model.created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": engine and engine.max_context,
    }


def _error_body(error: ApiError) -> Json:
    usual = "api_error" if error.status >= 500 else error.type
    fields: Json = {"type": _ERROR_TYPES.get(error.status, usual), "message": str(error)}
    if error.param == "thread":  # this has the SDK send the whole conversation instead
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields}


ANTHROPIC = Dialect(
    paths=("/v1/messages",),
    shared_paths={"/v1/models": "anthropic-version"},
    framing=NAMED_SERVER_SENT_EVENTS,
    error_body=_error_body,
    routes=[
        generating("/v1/messages", MessagesRequest, MessagesRenderer, "Anthropic's Messages."),
        Route("POST", _COUNT_PATH, count_tokens, MessagesRequest, MessagesRequest.parse),
        Route("GET", "/v1/models", list_models),
        Route("GET", "/v1/models/<path:name>", get_model),
    ],
)
