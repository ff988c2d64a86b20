"""What the engine raises. Each message is one line, fit to show to a user."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

CancelCheck = Callable[[], None]
"""Called now and then during a load. It raises once the load has been cancelled."""


class EngineError(Exception):
    """The base of all the errors that callers see."""

    index: int | None = None
    """Which of a batch's prompts is at fault, if one is."""


class LoadError(EngineError):
    """The model cannot be served: it is missing, gated, unsupported, damaged or too large."""


class NotEnoughMemoryError(LoadError):
    """The model, with its KV cache, does not fit: it needs `shortfall` more bytes on `device`."""

    def __init__(self, message: str, device: str = "", shortfall: int = 0) -> None:
        super().__init__(message)
        self.device, self.shortfall = device, shortfall


class MtpHeadError(LoadError):
    """The model's multi-token head is damaged or does not fit. The model may load without it."""


class InvalidRequestError(EngineError, ValueError):
    """A request that would fail again if retried. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(InvalidRequestError):
    """The prompt leaves no room for a reply."""

    limit: int | None = None
    tokens: int | None = None
    """The prompt's length. If it is far too long, counting stopped here."""


class OverloadedError(EngineError):
    """The queue is full. The same request may pass later."""


class GenerationError(EngineError):
    """This request failed while it ran. Other requests go on."""


class EngineStoppedError(EngineError):
    """The engine has closed or failed, and serves no more requests."""


class DeviceLostError(Exception):
    """Raised by a runner when no later step can succeed. Callers never see it."""


class WorkersLostError(DeviceLostError):
    """The device was in worker processes, and no step can succeed until they are replaced."""


@contextmanager
def blaming_prompt(index: int, prompts: int) -> Iterator[None]:
    """Have an error say which of so many prompts it is about."""
    try:
        yield
    except (InvalidRequestError, GenerationError) as error:
        error.index = index
        if prompts > 1:
            error.args = (f"{error} (at prompt index {index})",)
        raise


def leaves(error: BaseException) -> list[BaseException]:
    """The errors in a group and its subgroups, or else just this one."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error]


def one_line(error: BaseException) -> str:
    """The first line of another library's error, to quote in one of ours."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0] if lines else type(error).__name__


@contextmanager
def as_load_error(what_failed: str) -> Iterator[None]:
    """Turn any error into a `LoadError`: a bad checkpoint can make a library raise anything."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"{what_failed}: {one_line(error)}") from error
