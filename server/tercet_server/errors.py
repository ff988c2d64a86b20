"""Every failure that a client is told of, and the status that goes with it."""

from typing import Any

import structlog
from werkzeug.exceptions import HTTPException

import tercet_engine as engine

logger = structlog.get_logger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """Clients retry 408, 429 and every 5xx, so what a retry cannot mend has another status."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @property
    def body(self) -> dict[str, Any]:
        """In OpenAI's shape."""
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    @property
    def headers(self) -> dict[str, str]:
        match self.status:
            case 401:
                return {"www-authenticate": "Bearer"}
            case 429 | 503:
                return {"retry-after": "1"}
            case 504:  # a retry would only overrun the caller's own deadline
                return {"x-should-retry": "false"}
        return {}


def invalid(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, "invalid_request", message, param)


def unsupported(feature: str, param: str) -> ApiError:
    return ApiError(400, "unsupported_feature", f"{param}: {feature} is not supported", param)


def api_error(error: Exception) -> ApiError:
    """What to tell the client. Anything unforeseen is logged with its traceback."""
    match error:
        case ApiError():
            return error
        case engine.ContextLengthError():
            return ApiError(400, "context_length_exceeded", str(error), error.param)
        case engine.InvalidRequestError():
            return invalid(str(error), error.param)
        case engine.OverloadedError():
            return ApiError(429, "overloaded", str(error))
        case engine.GenerationError():
            return ApiError(500, "generation_failed", str(error))
        case engine.EngineStoppedError():
            return ApiError(503, "engine_stopped", str(error))
        case HTTPException(code=400):
            return invalid(str(error.description))
        case HTTPException(code=int(status)) if status < 500:
            return ApiError(status, error.name.lower().replace(" ", "_"), str(error.description))
    logger.error("unexpected error", exc_info=error)
    return ApiError(500, "internal_error", "the server failed on this request; its log says why")
