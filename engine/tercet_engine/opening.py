"""The scope that holds a model: its step thread, and any worker processes."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Literal

import trio

from tercet_engine.engine import Engine
from tercet_engine.runtime.bridge import Bridge
from tercet_engine.runtime.commands import Stop
from tercet_engine.types.options import Options

if TYPE_CHECKING:
    from tercet_engine.loading.loader import Prepared

_BITS = {None: None, "int8": 8, "int4": 4}


@asynccontextmanager
async def open_engine(
    model: str | os.PathLike[str],
    *,
    backend: str = "auto",
    device: str = "auto",
    dtype: str = "auto",
    quantize: Literal["int8", "int4"] | None = None,
    speculate: Literal["off", "ngram"] = "off",
    threads: int | None = None,
    max_context: int | None = None,
    kv_cache_tokens: int | None = None,
    max_running: int | None = None,
    max_waiting: int = 2048,
    step_tokens: int | None = None,
    step_timeout: float = 120.0,
    default_max_tokens: int = 8192,
    chat_template: str | None = None,
    overlap: bool | None = None,
    random_weights: bool = False,
    lora: Mapping[str, str | os.PathLike[str]] | None = None,
    tp: int = 1,
    isolate: bool = False,
    ray: str | None = None,
) -> AsyncIterator[Engine]:
    """Load a model from a Hugging Face id or a folder, and run it until the block exits.

    The options are those of `tercet serve`, but `chat_template` is the template's text, and
    `lora` has each adapter's folder or id by its name. Those that are None or "auto" are chosen for
    the machine and the model.

    Raises:
        LoadError: if the model cannot be served.
        EngineStoppedError: if the engine fails, or its workers do time after time. The
            block is cancelled first.
    """
    sizes = {
        "threads": threads,
        "max_context": max_context,
        "kv_cache_tokens": kv_cache_tokens,
        "max_running": max_running,
        "step_tokens": step_tokens,
    }
    limits = {"step_timeout": step_timeout, "default_max_tokens": default_max_tokens, "tp": tp}
    for name, value in {**sizes, **limits}.items():
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be above 0, not {value}")
    if max_waiting < 0:
        raise ValueError(f"max_waiting must be at least 0, not {max_waiting}")
    if quantize not in _BITS:
        raise ValueError(f"quantize must be 'int8', 'int4' or None, not {quantize!r}")
    if speculate not in ("off", "ngram"):
        raise ValueError(f"speculate must be 'off' or 'ngram', not {speculate!r}")

    options = Options(
        backend=backend,
        device=device,
        dtype=dtype,
        chat_template=chat_template,
        random_weights=random_weights,
        bits=_BITS[quantize],
        speculate=speculate == "ngram",
        overlap=overlap,
        lora={name: os.fspath(source) for name, source in (lora or {}).items()},
        ranks=tp,
        **sizes,
    )
    beside = partial(trio.to_thread.run_sync, abandon_on_cancel=True)
    prepared = await beside(_prepare, os.fspath(model), options)
    async with _own_nursery() as nursery:
        supervisor = None
        if tp > 1 or isolate or ray:
            from tercet_engine.distributed.supervisor import Supervisor

            supervisor = Supervisor(prepared.recipe, prepared.ranks, options, ray, step_timeout)
            loaded = prepared.assemble(await nursery.start(supervisor.run), supervisor.device)
        else:
            loaded = await beside(prepared.load_here)
        bridge = Bridge(
            loaded.scheduler,
            loaded.runner,
            capacity=loaded.max_running + max_waiting,
            step_timeout=step_timeout,
            overlap=loaded.overlap,
        )
        if supervisor:
            supervisor.serve(bridge)
        async with running(bridge):
            yield Engine(
                bridge,
                loaded.text,
                loaded.backend,
                default_max_tokens,
                list(options.lora),
                lambda: supervisor is not None and supervisor.recovering,
            )


def _prepare(model: str, options: Options) -> "Prepared":
    # Importing torch takes seconds, in which a server should already answer health checks.
    from tercet_engine.loading.loader import prepare

    return prepare(model, options)


@asynccontextmanager
async def running(bridge: Bridge) -> AsyncIterator[None]:
    """Run the step thread beside the block."""
    async with _own_nursery() as nursery:
        nursery.start_soon(bridge.run)
        try:
            yield
        finally:
            bridge.post(Stop())


@asynccontextmanager
async def _own_nursery() -> AsyncIterator[trio.Nursery]:
    """Its tasks are cancelled when the block ends, and callers catch errors without `except*`."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        # If the engine failed, its error is the first, and the block's is only a consequence.
        error = group.exceptions[0]
    else:
        return
    raise error


def release_memory() -> None:
    """Give the system back what closed engines took, once nothing refers to them.

    It collects garbage, which holds up every thread for a moment.
    """
    from tercet_engine.loading.sizing import give_back_unused

    give_back_unused()
