"""`/admin`: load and unload models, and list and cancel requests."""

from typing import Any

import trio
from pydantic import ConfigDict, Field, model_validator

from tercet_engine import LoadError
from tercet_server.api.common.dialect import Route
from tercet_server.api.common.rendering import Json
from tercet_server.api.openai.routes import card
from tercet_server.http.errors import ApiError, invalid
from tercet_server.models.manager import NameTakenError, ServedName
from tercet_server.models.served import ServedModel
from tercet_server.models.settings import ModelSettings, SettingsError
from tercet_server.requests.scope import RequestScope
from tercet_server.requests.stats import RequestStats


class LoadRequest(ModelSettings):
    """A setting that is left out is the server's own."""

    model_config = ConfigDict(extra="forbid")  # ignoring a misspelt one would load the wrong thing

    model: str = Field(min_length=1, description="A Hugging Face id or a folder.")

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, body: dict[str, Any]) -> dict[str, Any]:
        """Null resets a setting that the server was started with, for this model."""
        defaults = {name: field.default for name, field in ModelSettings.model_fields.items()}
        return {name: defaults.get(name) if v is None else v for name, v in body.items()}


async def models(scope: RequestScope) -> Json:
    """Every model, with its state."""
    return {"object": "list", "data": [*map(_state, scope.server.models)]}


async def load(asked: LoadRequest, scope: RequestScope) -> Json:
    """Load a model, in place of a failed one with its id. A disconnect does not stop the load.

    For a model that is served already, `replicas` by itself changes their number.
    """
    server = scope.server
    if server.draining.is_set():
        raise ApiError(503, "shutting_down", "the server is shutting down")
    own = {name: getattr(asked, name) for name in asked.model_fields_set - {"model"}}
    served = next((m for m in server.models if m.id == asked.model and not m.failure), None)
    if served and asked.replicas and own.keys() == {"replicas"}:
        try:
            await served.set_replicas(asked.replicas, scope.client)
        except LoadError as error:
            raise ApiError(400, "load_failed", str(error), "replicas") from None
        return card(ServedName(served, None), scope)
    try:
        model = ServedModel(asked.model, server.models.settings.for_later_model(**own))
        await server.models.load(model)
    except NameTakenError as error:
        raise ApiError(409, "model_exists", str(error), "model") from None
    except SettingsError as error:
        raise invalid(str(error), "chat_template") from None
    return card(ServedName(model, None), scope)


async def unload(scope: RequestScope, name: str) -> Json:
    """Unload a model, and answer when it is gone. Its requests end with an error."""
    model, adapter = scope.server.models.resolve_id(name)
    if adapter:
        raise invalid(f"{adapter} is an adapter, which goes only with {model.id}", "model")
    await scope.server.models.unload(model)
    return {"id": model.id, "object": "model", "deleted": True}


async def requests(scope: RequestScope) -> Json:
    """The live requests, oldest first."""
    data = [_summary(live.stats) for live in scope.server.working()]
    return {"object": "list", "data": data}


async def cancel(scope: RequestScope, name: str) -> Json:
    """Cancel a request, and answer when its blocks are free."""
    # A reply's id is the request's, behind a prefix such as `chatcmpl-`.
    request_id = name.replace("_", "-").rpartition("-")[2]
    for live in scope.server.working():
        if live.stats.id == request_id:
            live.stop("operator")
            await live.work_ended.wait()
            return {"id": request_id, "object": "request", "cancelled": True}
    raise ApiError(404, "request_not_found", f"there is no live request {name!r:.100}")


def _state(model: ServedModel) -> Json:
    state: Json = {"id": model.id, "state": model.state, "error": model.failure}
    replicas = [each._asdict() for each in model.engine.replicas] if model.engine else []
    return state | {"replicas": replicas} if replicas else state


def _summary(stats: RequestStats) -> Json:
    ticket = stats.ticket
    return {
        "id": stats.id,
        "model": stats.model,
        "route": stats.route,
        "key": stats.caller.key.name or None,
        "state": ticket.state if ticket else "preparing",
        "prompt_tokens": ticket.prompt_tokens if ticket else 0,
        "completion_tokens": stats.usage.completion_tokens,
        "blocks": ticket.blocks_held if ticket else 0,
        "age_seconds": round(trio.current_time() - stats.arrived, 3),
    }


ROUTES = [
    Route("GET", "/admin/models", models),
    Route("POST", "/admin/models", load, LoadRequest),
    Route("DELETE", "/admin/models/<path:name>", unload),
    Route("GET", "/admin/requests", requests),
    Route("DELETE", "/admin/requests/<name>", cancel),
]
