"""`tercet batch`: runs a file of requests through the server's routes, with no socket."""

import json
import logging
import signal
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NoReturn

import trio
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tercet_server.api.common.rendering import Json
from tercet_server.application import Application
from tercet_server.cli.batch_files import Line, Results, read_requests
from tercet_server.cli.garbage_collection import import_and_freeze
from tercet_server.cli.process import exit_now, fail
from tercet_server.cli.serve import create_application
from tercet_server.cli.settings import Settings
from tercet_server.models.settings import SettingsError
from tercet_server.telemetry.logs import configure_logging

_LINES_PER_PLACE = 3  # so that a prepared request is always waiting when a place comes free
_RETRY_SECONDS = 0.1


async def run_batch(settings: Settings, source: Path, target: Path) -> NoReturn:
    lines, results = _open_files(source, target)
    left = [line for line in lines if line.error or line.custom_id not in results.done]
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with closing(results), Progress(*columns, console=console) as progress:
        configure_logging(logging.WARNING)  # now, so that it writes above the bar
        batch = _Batch(settings, results, progress, len(lines), len(lines) - len(left))
        await batch.run(left)
    if batch.failure:
        fail(f"{batch.failure}; the same command goes on from here")
    done = f"{batch.ended} of {len(lines)} requests are in {target}; {results.failed} failed"
    console.print(done + ("; the same command goes on from here" if batch.signal else ""))
    exit_now(128 + batch.signal if batch.signal else 0)


def _open_files(source: Path, target: Path) -> tuple[list[Line], Results]:
    try:
        lines = [*read_requests(source)]
        if target.is_file() and target.samefile(source):
            raise SettingsError("--input and --output are the same file")
        return lines, Results(target)
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"cannot use the batch's files: {error}") from None


class _Batch:
    def __init__(
        self, settings: Settings, results: Results, progress: Progress, total: int, ended: int
    ) -> None:
        self.ended = ended
        self.signal = 0
        self.failure: str | None = None
        self._settings, self._results, self._progress = settings, results, progress
        self._bar = progress.add_task("loading", total=total, completed=ended)
        self._application = create_application(settings.for_batch(), exposed=False)

    async def run(self, lines: list[Line]) -> None:
        models = self._application.server.models
        async with trio.open_nursery() as self._nursery:
            self._nursery.start_soon(self._stop_at_signal)
            places = 1
            if not all(line.error for line in lines):
                await import_and_freeze(self._settings)
                self._nursery.start_soon(models.run)
                for model in models:
                    await model.settled.wait()
                    if model.failure:
                        return self._stop(f"{model.id} did not load: {model.failure}")
                places = sum(m.engine.max_running if m.engine else 64 for m in models)
            self._progress.update(self._bar, description="running")
            shared = iter(lines)
            async with trio.open_nursery() as senders:
                for _ in range(min(_LINES_PER_PLACE * places, len(lines))):
                    senders.start_soon(self._send_each, shared)
            return self._stop(None)

    async def _send_each(self, lines: Iterator[Line]) -> None:
        models = self._application.server.models
        try:
            for line in lines:
                if line.error:
                    self._results.refuse(line, line.error)
                else:
                    while (answer := await _call(self._application, line))[0] == 429:  # noqa: ASYNC110
                        await trio.sleep(_RETRY_SECONDS)
                    if answer[0] == 503 and not any(model.takes_requests for model in models):
                        return self._stop(answer[2]["error"]["message"])
                    self._results.add(line, *answer)
                self.ended += 1
                self._progress.advance(self._bar)
        except OSError as error:
            self._stop(f"cannot write a result: {error}")
        return None

    async def _stop_at_signal(self) -> None:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            self.signal = await anext(signals)
            self._stop(None)

    def _stop(self, failure: str | None) -> None:
        self.failure = self.failure or failure
        self._nursery.cancel_scope.cancel()


async def _call(application: Application, line: Line) -> tuple[int, str, Json]:
    """One ASGI request. Returns its status, its id and its body."""
    unread = [{"type": "http.request", "body": line.body, "more_body": False}]
    sent: list[Any] = []

    async def receive() -> Any:
        return unread.pop() if unread else await trio.sleep_forever()

    async def send(message: Any) -> None:
        sent.append(message)

    request: Any = {
        "type": "http",
        "http_version": "1.1",
        "method": "POST",
        "scheme": "http",
        "path": line.path,
        "query_string": b"",
        "headers": [(b"host", b"localhost")],
    }
    await application(request, receive, send)
    start, *parts = sent
    body = json.loads(b"".join(part["body"] for part in parts))
    return start["status"], dict(start["headers"])[b"x-request-id"].decode(), body
