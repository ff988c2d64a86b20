"""`POST /api/pull` and `DELETE /api/delete`, which change the server's disk."""

import shlex
from contextlib import suppress

import trio
from quart import Response

from tercet_engine import LoadError, find_downloads, pull_model
from tercet_server.api.common.progress import Send, stream_events
from tercet_server.api.common.rendering import JSON_LINES, Json
from tercet_server.api.ollama.models import NamedModel
from tercet_server.api.ollama.renderer import error_body
from tercet_server.http.errors import ApiError, invalid
from tercet_server.requests.scope import RequestScope


class PullRequest(NamedModel):
    stream: bool = True


async def pull(request: PullRequest, scope: RequestScope) -> Json | Response:
    """Download a model from Hugging Face, and offer it on demand. This needs the admin key."""
    name = _checked(request, scope, "pull")
    pulling, success = {"status": f"pulling {name}"}, {"status": "success"}
    if not request.stream:
        await _pull(name, scope)
        return success

    async def work(send: Send) -> None:
        send(pulling)
        await _pull(name, scope)
        send(success)

    return await stream_events(scope, JSON_LINES, error_body, work, idle=pulling)


async def delete(request: NamedModel, scope: RequestScope) -> Json:
    """Unload a model, and delete its files and its prepared copy. This needs the admin key."""
    name, models = _checked(request, scope, "rm"), scope.server.models
    try:
        found = await trio.to_thread.run_sync(find_downloads, name)
    except LoadError as error:
        raise ApiError(404, "model_not_found", str(error), "model") from None
    if len(found) > 1:
        names = ", ".join(download.name for download in found)
        raise invalid(f"{name} means several models; delete each by its name: {names}", "model")
    if not (download := found[0]).delete_files:
        raise invalid(f"{name} is in Ollama's own store, which only `ollama rm` changes", "model")
    for model in [*models]:
        with suppress(LoadError):
            its = await trio.to_thread.run_sync(find_downloads, model.source)
            if all(each.name == download.name for each in its):
                await models.unload(model)
    try:
        await trio.to_thread.run_sync(download.remove, models.settings)
    except (LoadError, OSError) as error:
        raise invalid(str(error), "model") from None
    return {"status": "success"}


def _checked(request: NamedModel, scope: RequestScope, command: str) -> str:
    if scope.key is not scope.server.keys.admin:
        instead = f"run `tercet {command} {shlex.quote(request.given[:200] or 'MODEL')}`"
        problem = f"this needs the server's --admin-key; or {instead} on the server's machine"
        raise ApiError(403, "admin_key_needed", problem)
    if not request.given:
        raise invalid("model: Field required", "model")
    return request.given


async def _pull(name: str, scope: RequestScope) -> None:
    models, check = scope.server.models, trio.from_thread.check_cancelled
    try:
        pulled = await trio.to_thread.run_sync(
            pull_model, name, models.settings.for_later_model(), check, abandon_on_cancel=True
        )
    except LoadError as error:
        raise ApiError(400, "load_failed", str(error), "model") from None
    if model := models.offered(*pulled):
        await models.load(model)
