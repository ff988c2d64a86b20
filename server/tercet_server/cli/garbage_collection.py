"""Keeps Python's garbage collection short."""

import gc
from contextlib import suppress

import trio

from tercet_engine import import_libraries
from tercet_server.cli.settings import Settings

_IMPORT_THRESHOLD = 200_000  # at the usual one, collections take a fifth of importing torch
_SERVING_THRESHOLD = 20_000  # more than a step of 256 streams allocates, and then frees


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
