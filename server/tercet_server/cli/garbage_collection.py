"""Keeps Python's garbage collection short, and gives freed memory back to the system."""

import gc
from contextlib import suppress

import psutil
import trio

from tercet_engine import import_libraries
from tercet_server.cli.settings import Settings
from tercet_server.models.served import return_memory
from tercet_server.requests.scope import ServerState

_IMPORT_THRESHOLD = 200_000  # at the usual one, collections take a fifth of importing torch
_SERVING_THRESHOLD = 20_000  # more than a step of 256 streams allocates, and then frees
_IDLE_GROWTH = 4 * 2**20  # of the process, after which an idle server trims its heap
_BURST_BYTES = 128 * 2**20  # of bodies, after which a busy one does too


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
    process = psutil.Process()
    at_rest = process.memory_info().rss
    while True:
        await trio.sleep(1)
        was_idle, size = server.is_idle, process.memory_info().rss
        has_grown = was_idle and size > (at_rest := min(at_rest, size)) + _IDLE_GROWTH
        is_due = has_grown or server.bodies.freed_bytes > _BURST_BYTES
        if is_due and not server.models.load_lock.locked():
            server.bodies.freed_bytes = 0
            await return_memory()
            at_rest = process.memory_info().rss if was_idle and server.is_idle else at_rest
