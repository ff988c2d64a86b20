"""Keeps Python's garbage collection short, and runs it when memory grows."""

import gc
from collections.abc import Callable
from contextlib import suppress

import psutil
import trio

from tercet_engine.opening import import_libraries
from tercet_server.cli.settings import Settings

_IMPORT_THRESHOLD = 200_000  # at the usual one, collections take a fifth of importing torch
_SERVING_THRESHOLD = 20_000  # more than a step of 256 streams allocates, and then frees
_CHECK_SECONDS = 0.5
_GROWTH_WHILE_BUSY = 64 * 2**20  # a collection holds up every stream for a moment
_GROWTH_WHILE_IDLE = 2 * 2**20


async def import_and_freeze(settings: Settings) -> None:
    """Hide the libraries' objects from the collector, or each full collection would walk them all.

    What is frozen is never collected. So this is done once, before any model has loaded, and so
    before any request can be running on one.
    """
    gc.set_threshold(_IMPORT_THRESHOLD)
    with suppress(Exception):  # the first load meets the same error, and reports it
        await trio.to_thread.run_sync(
            import_libraries, settings.model, settings, abandon_on_cancel=True
        )
    gc.freeze()
    gc.set_threshold(_SERVING_THRESHOLD)


async def collect_as_memory_grows(is_idle: Callable[[], bool]) -> None:
    """Python collects by the count of objects, not by their size.

    A request that ends in an exception is left in a reference cycle with it, so a few large ones
    could hold gigabytes for a long time.
    """
    process = psutil.Process()
    busy_floor = idle_floor = process.memory_info().rss
    while True:
        await trio.sleep(_CHECK_SECONDS)
        idle, memory = is_idle(), process.memory_info().rss
        if memory > (idle_floor + _GROWTH_WHILE_IDLE if idle else busy_floor + _GROWTH_WHILE_BUSY):
            gc.collect()
            busy_floor = memory = process.memory_info().rss
            idle_floor = memory if idle else idle_floor
        busy_floor, idle_floor = min(busy_floor, memory), min(idle_floor, memory)
