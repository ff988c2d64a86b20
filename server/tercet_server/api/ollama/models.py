"""Ollama's routes that describe models, and what an empty prompt does to one."""

import hashlib
import time
from datetime import UTC, datetime

from tercet_engine import LoadError, ModelInfo
from tercet_server.api.common.fields import NullsAsAbsent
from tercet_server.api.common.rendering import Json
from tercet_server.api.ollama.requests import OllamaRequest
from tercet_server.http.errors import ApiError
from tercet_server.models.manager import ServedName
from tercet_server.requests.scope import RequestScope

_FOREVER = 100 * 365 * 86400  # seconds; Ollama's own command shows so distant a time as "Forever"
_VARIABLES = {".Tools": "tools", ".Suffix": "insert"}


class NamedModel(NullsAsAbsent):
    model: str = ""
    name: str = ""
    """The older field for it. Some clients send both, with one empty."""

    @property
    def given(self) -> str:
        return (self.model or self.name).strip()


async def load_or_unload(request: OllamaRequest, scope: RequestScope, task: str = "chat") -> str:
    """For a request with nothing to compute. Returns its `done_reason`."""
    if request.keep_alive == 0:
        await scope.accept(request.common, task).model.unload_when_idle()
        scope.stats.outcome = "completed"
        return "unload"
    async with scope.engine(request.common, task=task):
        return "load"


async def tags(scope: RequestScope) -> Json:
    """The models that take requests, and their adapters."""
    listed = scope.server.models.listed(scope.key)
    for served in listed:
        served.model.engine_to_describe()
    return {
        "models": [_summary(each) | {"modified_at": _time(each.model.created)} for each in listed]
    }


async def running(scope: RequestScope) -> Json:
    """The models that are loaded."""
    models = []
    for served in scope.server.models.served(scope.key):
        if engine := served.model.engine:
            size = engine.weight_bytes + engine.kv_cache_bytes
            state = {
                "size": size,
                "size_vram": size if engine.backend == "triton" else 0,
                "context_length": engine.max_context,
                "expires_at": _time(time.time() + min(served.model.seconds_left, _FOREVER)),
            }
            models.append(_summary(served) | state)
    return {"models": models}


async def show(request: NamedModel, scope: RequestScope) -> Json:
    """A model's capabilities, context length, template and default sampling. It is not loaded."""
    served = scope.server.models.resolve(request.given, key=scope.key)
    engine = served.model.engine_to_describe()
    try:
        info = await served.model.info()
    except LoadError as error:
        raise ApiError(503, "model_failed", f"{served.id}: {error}") from None
    can = {
        "completion": info.task == "chat",
        "tools": info.task == "chat" and info.chat_template,  # we add them to any template
        "thinking": info.thinks,
        "vision": info.sees,
        "insert": info.fills_in,
        "embedding": info.task == "embeddings",
        "transcription": info.task == "transcription",
    }
    own = engine and served.adapter and engine.tokenizer_info(served.adapter)["chat_template"]
    template = own or info.chat_template
    # Editors look for these variables of Ollama's templates, and not at the capabilities.
    if variables := " ".join(name for name, does in _VARIABLES.items() if can[does]):
        template += f"{{# {variables} #}}"
    settings = {"num_ctx": info.context, **info.samplers}
    parameters = (f"{name} {value}" for name, value in settings.items())
    return {
        "capabilities": [*filter(can.get, can)],
        "details": _details(info),
        "model_info": {
            "general.architecture": info.family,
            "general.basename": served.id,
            f"{info.family}.context_length": info.context,
            f"{info.family}.embedding_length": info.hidden_size,
        },
        "template": template,
        "parameters": "\n".join(parameters).replace("repetition_penalty", "repeat_penalty"),
        "modelfile": "",
        "modified_at": _time(served.model.created),
    }


def _summary(served: ServedName) -> Json:
    name, info = served.id if ":" in served.id else f"{served.id}:latest", served.model.known_info
    return {
        "name": name,
        "model": name,
        "digest": hashlib.sha256(name.encode(errors="replace")).hexdigest(),
        "size": info.file_bytes if info else 0,
        "details": _details(info),
    }


def _details(info: ModelInfo | None) -> Json:
    return {
        "parent_model": "",
        "format": info.format if info else "",
        "family": info.family if info else "",
        "families": [info.family] if info else [],
        "parameter_size": "",
        "quantization_level": info.precision if info else "",
    }


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
