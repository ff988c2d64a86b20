"""`tercet batch`: runs a file of requests through the server's routes, with no socket."""

import json
import logging
import signal
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, cast

import httpx
import trio
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tercet_engine import hash_model, leaves
from tercet_server.cli.batch_files import Line, Results, read_requests
from tercet_server.cli.garbage_collection import import_and_freeze
from tercet_server.cli.process import exit_now, fail
from tercet_server.cli.serve import create_application
from tercet_server.cli.settings import Settings
from tercet_server.http.errors import ApiError
from tercet_server.models.served import ServedModel
from tercet_server.models.settings import SettingsError
from tercet_server.telemetry.logs import configure_logging

_SENT_PER_RUNNING = 3  # so that a prepared request is always waiting when a running one ends
_RETRY_SECONDS = 0.1


async def run_batch(settings: Settings, source: Path, target: Path) -> NoReturn:
    lines, results = _open_files(source, target)
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        configure_logging(logging.WARNING)  # now, so that it writes above the bar
        batch = _Batch(settings, results, progress)
        await batch.run(lines)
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
    def __init__(self, settings: Settings, results: Results, progress: Progress) -> None:
        self.ended = 0
        self.signal = 0
        self.failure: str | None = None
        self._settings, self._results, self._progress = settings, results, progress
        self._bar = progress.add_task("loading", total=None)
        application = create_application(settings.for_batch(), exposed=False)
        self._transport = httpx.ASGITransport(cast(Any, application))
        self._models = application.server.models

    async def run(self, lines: list[Line]) -> None:
        try:
            with closing(self._results):
                async with trio.open_nursery() as self._nursery:
                    await self._nursery.start(self._stop_at_signal)
                    await self._run(lines)
                    self._stop(None)
        except* OSError as errors:
            self._stop(f"cannot write the results: {leaves(errors)[0]}")

    async def _run(self, lines: list[Line]) -> None:
        ids = await trio.to_thread.run_sync(self._result_ids, lines, abandon_on_cancel=True)
        left = [line for line in lines if ids.get(line.number) not in self._results.earlier]
        self.ended = len(lines) - len(left)
        self._progress.update(self._bar, total=len(lines), completed=self.ended)
        max_running = 1
        if not all(line.error for line in left):
            await import_and_freeze(self._settings)
            self._nursery.start_soon(self._models.run)
            for model in self._models:
                await model.settled.wait()
                if model.failure:
                    return self._stop(f"{model.id} did not load: {model.failure}")
            max_running = sum(m.engine.max_running if m.engine else 64 for m in self._models)
        # Only now, so that a mistyped model leaves the output as it is.
        if backup := self._results.start({*ids.values()}):
            self._progress.console.print(
                f"the output had results that are not for these requests and this model; "
                f"all that it had is now in {backup}"
            )
        self._progress.update(self._bar, description="running")
        shared = iter(left)
        async with trio.open_nursery() as senders:
            for _ in range(min(_SENT_PER_RUNNING * max_running, len(left))):
                senders.start_soon(self._send_each, shared, ids)
        return None

    def _result_ids(self, lines: list[Line]) -> dict[int, str]:
        """By line number, for the lines that can be sent. This blocks."""

        @cache
        def hashes(model: ServedModel) -> dict[str | None, str]:
            name, check = model.settings.served_name, trio.from_thread.check_cancelled
            return hash_model(model.source, name, model.options, check)

        @cache
        def hash_for(name: str | None) -> str:
            with suppress(ApiError):
                if name:
                    model, adapter = self._models.resolve(name)
                    return hashes(model)[adapter]
            # Which model takes a request that names none is not known until they have loaded.
            return "".join(hashes(model)[None] for model in self._models)

        return {
            line.number: line.result_id(hash_for(line.model)) for line in lines if not line.error
        }

    async def _send_each(self, lines: Iterator[Line], ids: dict[int, str]) -> None:
        for line in lines:
            if line.error:
                self._results.refuse(line, line.error)
            else:
                while (answer := await self._call(line)).status_code == 429:  # noqa: ASYNC110
                    await trio.sleep(_RETRY_SECONDS)
                status, body = answer.status_code, json.loads(await answer.aread())
                if status == 503 and not any(model.takes_requests for model in self._models):
                    return self._stop(body["error"]["message"])
                self._results.add(
                    line, ids[line.number], status, answer.headers["x-request-id"], body
                )
            self.ended += 1
            self._progress.advance(self._bar)
        return None

    async def _call(self, line: Line) -> httpx.Response:
        request = httpx.Request("POST", f"http://localhost{line.path}", content=line.body)
        return await self._transport.handle_async_request(request)

    async def _stop_at_signal(self, task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            task_status.started()
            self.signal = await anext(signals)
            self._stop(None)

    def _stop(self, failure: str | None) -> None:
        self.failure = self.failure or failure
        self._nursery.cancel_scope.cancel()
