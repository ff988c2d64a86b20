"""Logs go to standard error: readable on a terminal, and JSON lines elsewhere."""

import logging
import sys

import structlog
from structlog.typing import Processor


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
