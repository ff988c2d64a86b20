"""Logs go to standard error: readable on a terminal, and JSON lines elsewhere."""

import io
import logging
import os
import sys
import threading
from queue import SimpleQueue

import structlog
from structlog.typing import Processor

logger = logging.getLogger(__name__)

_DESCRIPTOR = 2
_MAX_QUEUED = 4096
_MAX_CHARACTERS = 2**16


def configure_logging(level: int = logging.INFO) -> None:
    """This also covers what the engine and the libraries write through `logging`."""
    terminal = sys.stderr.isatty()
    stamp = structlog.processors.TimeStamper("%H:%M:%S" if terminal else "iso", utc=not terminal)
    common: list[Processor] = [structlog.stdlib.add_log_level, stamp]
    # Either way a client's text is escaped, so it cannot forge a line or drive the terminal.
    rendering: list[Processor] = (
        [
            structlog.dev.ConsoleRenderer(
                repr_native_str=True,
                sort_keys=False,
                pad_event_to=8,
                # The richer formatter prints local variables, and so prompts.
                exception_formatter=structlog.dev.plain_traceback,
            )
        ]
        if terminal
        else [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    )
    formatter = structlog.stdlib.ProcessorFormatter
    handler = logging.StreamHandler()
    processors = [formatter.remove_processors_meta, *rendering]
    handler.setFormatter(formatter(foreign_pre_chain=common, processors=processors))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    for package in ("tercet_server", "tercet_engine", "tercet_kernels"):
        logging.getLogger(package).setLevel(level)
    # Hypercorn has a handler of its own, and would write each line twice.
    logging.getLogger("hypercorn.error").handlers.clear()
    structlog.configure(
        processors=[*common, formatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
        cache_logger_on_first_use=True,
    )


class QueuedStandardError(io.TextIOBase):
    """It never makes the server wait: a thread writes, and drops what its queue has no room for.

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
