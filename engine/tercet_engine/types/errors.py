"""What the engine raises. Each message is one line, fit to show to a user."""

from collections.abc import Iterator
from contextlib import contextmanager


class EngineError(Exception):
    """The base of all the errors below."""


class LoadError(EngineError):
    """The model cannot be served: it is missing, gated, unsupported, damaged or too large."""


class InvalidRequestError(EngineError, ValueError):
    """A request that no retry can mend. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(InvalidRequestError):
    """The prompt leaves no room for a reply."""


class OverloadedError(EngineError):
    """The queue is full. The same request may pass later."""


class GenerationError(EngineError):
    """This request failed while it ran. Other requests go on."""


class EngineStoppedError(EngineError):
    """The engine has closed or failed, and serves no more requests."""


def one_line(error: BaseException) -> str:
    """Another library's error, cut down to fit in one of ours."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0] if lines else type(error).__name__


@contextmanager
def as_load_error(what_failed: str) -> Iterator[None]:
    """A checkpoint's files can make a library raise anything."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"{what_failed}: {one_line(error)}") from error
