"""The seam between `Engine`, which admits and charges every request, and what a model does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from tercet_engine.inputs.text import TextInputs
from tercet_engine.runtime.lease import OpenLease
from tercet_engine.types.client import Client
from tercet_engine.types.errors import GenerationError
from tercet_engine.types.plan import Failure

Call = TypeVar("Call")
Result = TypeVar("Result")


class Job(NamedTuple, Generic[Result]):
    """A call whose inputs are ready. No step has been spent on it."""

    prompt_tokens: int
    run: Callable[[OpenLease], AbstractAsyncContextManager[Result]]
    """Takes its leases from the argument. Its block has the result, which may be a live stream."""


@dataclass(frozen=True, kw_only=True)
class Task(ABC, Generic[Call, Result]):
    """`Call` holds the arguments of one of `Engine`'s methods, and `Result` is what it gives."""

    capability: ClassVar[str]
    does: ClassVar[str]
    do: ClassVar[str]
    """For the error "this model {does}, and cannot {do}"."""

    inputs: TextInputs
    open_lease: OpenLease
    """Only `Engine` calls it, so that every lease is counted."""

    @abstractmethod
    async def prepare(self, call: Call, adapter: int, client: Client) -> Job[Result]:
        """Check and tokenize. `adapter` is an index, or -1 for none."""


async def run_batches(open_lease: OpenLease, batches: Iterable[Sequence[Any]]) -> dict[int, Any]:
    """Run requests that have one output each, a batch at a time. The results are by request id."""
    results: dict[int, Any] = {}
    for batch in batches:
        async with open_lease(batch) as lease:
            while any(request.id not in results for request in batch):
                for output in await lease.receive():
                    if isinstance(output.end, Failure):
                        raise GenerationError(output.end.message)
                    results[output.request_id] = output.result
    return results
