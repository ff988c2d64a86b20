"""The start and the end of the process."""

import os
import sys
from contextlib import suppress
from typing import NoReturn

from tercet_server.telemetry.logs import QueuedStandardError


def fill_standard_streams() -> None:
    """If one was closed, the next socket would get its descriptor, and with it the logs."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = sys.stdout or os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(2, "w", closefd=False)


def fail(message: str) -> NoReturn:
    """Exit with one line, which is not a log's."""
    with suppress(OSError):
        print(f"error: {message}", file=sys.stderr)
    exit_now(1)


def exit_now(status: int) -> NoReturn:
    # An orderly exit would wait for a download, or crash beside a step that is still in C++.
    for stream in filter(None, [sys.stdout, sys.stderr]):
        with suppress(OSError, ValueError):
            stream.drain() if isinstance(stream, QueuedStandardError) else stream.flush()
    os._exit(status)
