"""A standard error that never makes the server wait, whoever is or is not reading it."""

import io
import logging
import os
import threading
from queue import SimpleQueue

logger = logging.getLogger(__name__)

_DESCRIPTOR = 2
_MAX_QUEUED = 4096
_MAX_CHARACTERS = 2**16


class QueuedStandardError(io.TextIOBase):
    """A thread of its own does the writing. What its queue has no room for is dropped.

    It takes the place of `sys.stderr`, and not only of our log handler, because libraries write
    there directly.
    """

    encoding = "utf-8"

    def __init__(self) -> None:
        self.dropped = 0
        self._queue = SimpleQueue[str | threading.Event]()
        threading.Thread(target=self._run, name="tercet-log", daemon=True).start()

    def write(self, text: str) -> int:
        if self._queue.qsize() >= _MAX_QUEUED:
            self.dropped += text.count("\n")
        else:
            self._queue.put(text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}\n")
        return len(text)

    def drain(self, seconds: float = 1) -> None:
        """Before an exit: wait, for a limited time, until all is written."""
        self._queue.put(reached := threading.Event())
        reached.wait(seconds)

    def fileno(self) -> int:
        return _DESCRIPTOR

    def isatty(self) -> bool:
        return os.isatty(_DESCRIPTOR)

    def _run(self) -> None:
        reported = 0
        while True:
            if isinstance(item := self._queue.get(), threading.Event):
                item.set()
            elif self._write_now(item) and self.dropped > reported and self._queue.empty():
                count, reported = self.dropped - reported, self.dropped
                logger.warning("dropped %d log lines, as standard error was not read", count)

    def _write_now(self, text: str) -> bool:
        data = text.encode(errors="backslashreplace")
        try:
            while data:
                data = data[os.write(_DESCRIPTOR, data) :]
        except OSError:
            self.dropped += text.count("\n")
        return not data
