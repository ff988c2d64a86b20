"""Keeps Python's garbage collection short, and gives freed memory back to the system."""

import gc
from contextlib import suppress

import psutil
import trio

from tercet_engine import import_libraries
from tercet_server.api.common.state import ServerState
from tercet_server.cli.settings import Settings
from tercet_server.models.served import return_memory

_IMPORT_THRESHOLD = 200_000  # at the usual one, collections take a fifth of importing torch
_SERVING_THRESHOLD = 20_000  # more than a step of 256 streams allocates, and then frees
_IDLE_GROWTH, _BUSY_GROWTH = 4 * 2**20, 128 * 2**20  # of the process, before it is trimmed


async def import_and_freeze(settings: Settings) -> None:
    """Hide the libraries' objects from the collector, or each full collection would walk them all.

    What is frozen is never collected. So this is done once, before any model has loaded, and so
    before any request can be running on one.
    """
    gc.set_threshold(_IMPORT_THRESHOLD)
    with suppress(Exception):  # the first load meets the same error, and reports it
        sources = [source for source, _ in settings.served_models()]
        await trio.to_thread.run_sync(import_libraries, sources, settings, abandon_on_cancel=True)
    gc.freeze()
    gc.set_threshold(_SERVING_THRESHOLD)


async def return_memory_after_bursts(server: ServerState) -> None:
    """glibc keeps freed pages. Returning them pauses replies, so a busy server does it seldom."""
    process, requests = psutil.Process(), server.requests
    # Freeing does not shrink the process, so what a burst has left shows only against `at_rest`.
    at_rest = trimmed = process.memory_info().rss
    while True:
        await trio.sleep(1)
        limit = at_rest + _IDLE_GROWTH if requests.is_idle else trimmed + _BUSY_GROWTH
        if process.memory_info().rss > limit and not server.models.load_lock.locked():
            was_idle = requests.is_idle
            await return_memory()
            trimmed = process.memory_info().rss
            at_rest = trimmed if was_idle and requests.is_idle else at_rest
        at_rest, trimmed = (min(each, process.memory_info().rss) for each in (at_rest, trimmed))
