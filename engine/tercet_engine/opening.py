"""`open_engine`: the scope that holds a model, its step thread, and any worker processes."""

import inspect
import os
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, Protocol

import trio
from pydantic import ValidationError

from tercet_engine.engine import Engine
from tercet_engine.loading.memory.amounts import Estimate
from tercet_engine.loading.memory.budget import Claim
from tercet_engine.types.options import CommonOptions, EngineOptions, first_problem

if TYPE_CHECKING:
    from tercet_engine.assembly.assembler import Assembler

P = ParamSpec("P")

_NEEDS_TRIO = (
    "open_engine needs `async with`, in a function that trio.run has started. In a script or a "
    "notebook, use tercet_engine.BlockingEngine(model) instead, and under asyncio, AsyncioEngine"
)


class _OpenEngine(Protocol[P]):
    def __call__(
        self, model: str | os.PathLike[str], *args: P.args, **options: P.kwargs
    ) -> AbstractAsyncContextManager[Engine]: ...


def _with_keywords_of(options: Callable[P, object]) -> Callable[[Any], _OpenEngine[P]]:
    """Show `help` and type checkers the keywords that `**keywords` stands for."""

    def decorate(function: Any) -> Any:
        own, keywords = inspect.signature(function), inspect.signature(options).parameters.values()
        function.__signature__ = own.replace(parameters=[own.parameters["model"], *keywords])
        return function

    return decorate


class _TrioOnly:
    """Says what to do if it is awaited, or entered without `async`, or outside Trio."""

    def __init__(self, block: AbstractAsyncContextManager[Engine]) -> None:
        self._block = block

    async def __aenter__(self) -> Engine:
        if not trio.lowlevel.in_trio_task():
            raise RuntimeError(_NEEDS_TRIO)
        return await self._block.__aenter__()

    async def __aexit__(self, *exception: Any) -> bool | None:
        return await self._block.__aexit__(*exception)

    def __enter__(self) -> NoReturn:
        raise TypeError(_NEEDS_TRIO)

    def __exit__(self, *exception: object) -> None: ...

    def __await__(self) -> NoReturn:
        raise TypeError(_NEEDS_TRIO)


@_with_keywords_of(EngineOptions)
def open_engine(model: str | os.PathLike[str], **keywords: Any) -> _TrioOnly:
    """Load a model from a Hugging Face id or a folder, and run it until the block exits.

    The options are those of `tercet serve`, but `chat_template` is the template's text, and
    `lora` maps each adapter's name to its folder or id. Defaults of None or "auto" are chosen
    for the machine and the model. If a load is cancelled, it has stopped by the time this exits.
    A program's engines share one memory budget, and so load one at a time.

    Raises:
        ValueError: if an option is out of range.
        LoadError: if the model cannot be served.
        EngineStoppedError: if the engine fails, or its workers do time after time. The block is
            cancelled first. If it raises an error of its own, both come in an `ExceptionGroup`.
    """
    return _TrioOnly(open_with_claim(model, keywords, Claim()))


@asynccontextmanager
async def open_with_claim(
    model: str | os.PathLike[str], keywords: dict[str, Any], claim: Claim
) -> AsyncIterator[Engine]:
    """`open_engine`, for a server that knows which other models it will load."""
    inspect.signature(open_engine).bind(model, **keywords)  # a TypeError for an unknown keyword
    try:
        options = EngineOptions(**keywords)
    except ValidationError as error:
        raise ValueError(" ".join(first_problem(error))) from None

    assembler = await trio.to_thread.run_sync(_read_model, os.fspath(model), options)
    from tercet_engine.assembly.cores import open_core, open_replicas

    opening = open_replicas if options.replicas else open_core
    async with opening(assembler, claim) as (core, profile):
        info = await trio.to_thread.run_sync(assembler.info)
        yield Engine(core, assembler.tasks(profile, core), profile, options, info)


async def estimate_memory(model: str, keywords: dict[str, Any]) -> Estimate:
    """What `open_engine` would need. It may download configs, but no weights."""

    def run() -> Estimate:
        from tercet_engine.disk_cache.description_cache import read_description
        from tercet_engine.loading.memory.estimates import estimate

        check_cancelled = trio.from_thread.check_cancelled
        return estimate(model, EngineOptions(**keywords), check_cancelled, read_description)

    return await trio.to_thread.run_sync(run, abandon_on_cancel=True)


def import_libraries(models: Iterable[str], options: CommonOptions) -> None:
    """Import the libraries that `open_engine` would import for these models. It takes seconds."""
    from transformers import PreTrainedTokenizerFast  # noqa: F401

    import tercet_engine.assembly.cores
    from tercet_engine.disk_cache.description_cache import has_description

    if not all(has_description(model, options) for model in models):
        # transformers is lazy. Any of its config classes brings in sympy and torch.distributed.
        from transformers import AutoTokenizer, LlamaConfig  # noqa: F401

        import tercet_engine.loading.description  # noqa: F401


def release_memory() -> None:
    """Return the memory of closed engines to the system, once nothing refers to them.

    It collects garbage, which holds up every thread for a moment.
    """
    from tercet_engine.loading.memory.sizing import release_unused_memory

    release_unused_memory()


def _read_model(model: str, options: EngineOptions) -> "Assembler":
    # Importing torch takes seconds, in which a server should already answer health checks.
    from tercet_engine.assembly import cores, read_model  # noqa: F401

    return read_model(model, options, trio.from_thread.check_cancelled)
