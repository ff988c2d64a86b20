"""Every failure that a client is told of, and the status that goes with it."""

import re
from collections.abc import Mapping
from typing import Any

import structlog
from werkzeug.exceptions import HTTPException

import tercet_engine as engine

logger = structlog.get_logger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """Clients retry 408, 429 and every 5xx, so an error that would recur has another status."""

    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, retry_after: int = 1
    ) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.status = status
        self.code = code
        self.param = param
        self.sizes: dict[str, int] = {}
        """For the log, which never has the message: what was too large, and its limit."""

    @property
    def type(self) -> str:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        return _TYPES.get(self.status, usual)

    @property
    def body(self) -> dict[str, Any]:
        """In the server's own shape, which is OpenAI's. A dialect may give it another."""
        fields = {"message": str(self), "type": self.type, "param": self.param, "code": self.code}
        return {"error": fields}

    @property
    def headers(self) -> dict[str, str]:
        match self.status:
            case 401:
                return {"www-authenticate": "Bearer"}
            case 429 | 503:
                return {"retry-after": str(self.retry_after)}
            case 409 | 504:  # a retry would meet the same name, or overrun the deadline
                return {"x-should-retry": "false"}
        return {}


def invalid(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, "invalid_request", message, param)


def unsupported(feature: str, param: str, instead: str = "") -> ApiError:
    message = f"{param}: {feature} is not supported" + (f"; use {instead}" if instead else "")
    return ApiError(400, "unsupported_feature", message, param)


def api_error(error: BaseException, params: Mapping[str, str] | None = None) -> ApiError:
    """What to tell the client. Anything unforeseen is logged with its traceback.

    `params` has the client's names for the engine's arguments, where they differ.
    """
    match error:
        case ApiError():
            answer = error
        case engine.InvalidRequestError():
            message, param = str(error), error.param
            if param and params and param in params:
                message, param = re.sub(f"^{param}", params[param], message), params[param]
            answer = invalid(message, param)
            if isinstance(error, engine.ContextLengthError):
                sizes = {"prompt_tokens": error.tokens, "max_context": error.limit}
                answer.code = "context_length_exceeded"
                answer.sizes = {name: size for name, size in sizes.items() if size}
        case engine.OverloadedError():
            answer = ApiError(429, "overloaded", str(error))
        case engine.GenerationError():
            answer = ApiError(500, "generation_failed", str(error))
        case engine.EngineStoppedError():
            answer = ApiError(503, "engine_stopped", str(error))
        case HTTPException(code=400):
            answer = invalid(str(error.description))
        case HTTPException(code=int(status)) if status < 500:
            answer = ApiError(status, error.name.lower().replace(" ", "_"), str(error.description))
        case _:
            logger.error("unexpected error", exc_info=error)
            message = "the server failed on this request; its log says why"
            answer = ApiError(500, "internal_error", message)
    drop_traceback(error)
    return answer


def drop_traceback(error: BaseException) -> None:
    """Its frames hold the request's data, often in a reference cycle with the error.

    Python collects cycles by their number, not their size, so a few hundred refused bodies would
    keep a gigabyte for a long time.
    """
    error.__traceback__ = error.__context__ = error.__cause__ = None
