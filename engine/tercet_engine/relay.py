"""Inside a replica: runs the front's requests on a step thread, and sends its reports back.

The front has prepared each request, and it reads the tokens. So no text is handled here.
"""

import socket
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any

import trio

from tercet_engine.assembly import read_model
from tercet_engine.assembly.cores import open_core
from tercet_engine.distributed import wire
from tercet_engine.distributed.dispatch import Start
from tercet_engine.distributed.replica_link import Answer, Call, Freed, Loaded
from tercet_engine.fair_limiter import on_behalf_of
from tercet_engine.inputs.processor import InputProcessor
from tercet_engine.loading.memory.amounts import Reserved
from tercet_engine.loading.memory.budget import Claim
from tercet_engine.runtime.bridge import Bridge
from tercet_engine.runtime.commands import Grant, Isolate, Release, Report
from tercet_engine.runtime.image_rows import move_tile
from tercet_engine.types.errors import GenerationError, LoadError, WorkersLostError, one_line
from tercet_engine.types.images import Tile
from tercet_engine.types.options import EngineOptions
from tercet_engine.types.plan import Failure, Output, Request, StepOutput

_WORKERS_POLL_SECONDS = 0.1


class Relay:
    """Its other public methods are what `Link.call` calls."""

    def __init__(self, front: socket.socket) -> None:
        self._front, self._sending = front, threading.Lock()
        self._scopes: dict[int, trio.CancelScope] = {}
        self._credits: dict[int, int] = {}

    async def run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            while True:
                receiving = trio.to_thread.run_sync(
                    wire.receive, self._front, abandon_on_cancel=True
                )
                self._handle(await receiving)

    async def load(self, model: str, options: EngineOptions, reserved: Reserved) -> Loaded:
        assembler = await trio.to_thread.run_sync(read_model, model, options, lambda: None)

        async def hold(task_status: trio.TaskStatus[Loaded]) -> None:
            claim = Claim()
            claim.others = reserved
            async with open_core(assembler, claim) as (self._core, profile):
                assert isinstance(self._core.leases, Bridge)
                self._core.leases.on_report = self._on_report
                self._inputs = assembler.tasks(profile, self._core)[0].inputs
                task_status.started(Loaded(profile, self._inputs.context, assembler.fingerprint()))
                while not self._core.is_recovering():  # noqa: ASYNC110
                    await trio.sleep(_WORKERS_POLL_SECONDS)
                # Its requests had better go on elsewhere than wait for new workers.
                raise WorkersLostError("it has lost a worker")

        loaded: Loaded = await self._nursery.start(hold)
        return loaded

    async def run_vision_stage(self, stage: int, tile: Tile) -> Tile:
        return move_tile(await self._core.run_vision_stage(stage, tile), "cpu")

    async def flush(self) -> None:
        await self._core.flush()

    def _handle(self, messages: list[Any]) -> None:
        for message in messages:
            match message:
                case Start(request, credit, _):
                    self._scopes[request.id], self._credits[request.id] = trio.CancelScope(), credit
                    self._nursery.start_soon(self._hold, message)
                case Grant(request_id, credit) if request_id in self._scopes:
                    self._credits[request_id] = credit
                    self._core.leases.post(message)
                case Release(request_ids):
                    for scope in filter(None, map(self._scopes.get, request_ids)):
                        scope.cancel()
                case Call():
                    self._nursery.start_soon(self._answer, message)

    async def _hold(self, start: Start) -> None:
        request, leases = start.request, self._core.leases
        try:
            with self._scopes[request.id] as scope:
                if isinstance(request, Request):
                    request = await self._completed(request)
                if start.is_suspect:
                    leases.post(Isolate(request.id))
                async with self._core.open_lease([request]) as lease:
                    leases.post(Grant(request.id, self._credits[request.id]))
                    lease.on_reply_freed = scope.cancel
                    await trio.sleep_forever()
        except Exception as error:
            leases.check_running()  # that is no fault of the request's
            failure = Output(request.id, None, Failure(f"it could not start: {one_line(error)}"))
            state = leases.statistics(), leases.block_counts()
            self._send(Report(StepOutput([failure]), (), (), False, *state))
        leases.check_running()  # or it would look as if it had been handed over
        if start.is_suspect:
            leases.post(Release([request.id]))  # in case it was cancelled before its lease
        del self._scopes[request.id], self._credits[request.id]
        self._send(Freed(request.id))

    async def _completed(self, request: Request) -> Request:
        """With this process's own copies of what does not pickle."""
        inputs = self._inputs.for_adapter(request.adapter)
        assert isinstance(inputs, InputProcessor)
        if budget := request.thinking_budget:
            budget = budget._replace(token_bytes=inputs.tokenizer.token_bytes)
        if (grammar := request.grammar) and inputs.compiler:
            with on_behalf_of(request.client):
                grammar = await inputs.compiler.rebuild(grammar)
        return replace(request, grammar=grammar, thinking_budget=budget)

    async def _answer(self, call: Call) -> None:
        try:
            result = await getattr(self, call.method)(*call.arguments)
        except (LoadError, GenerationError) as error:
            result = error
        self._send(Answer(call.id, result))

    def _on_report(self, report: Report) -> Report:
        """On the step thread, so that the front knows a step's requests before it can crash."""
        self._send(report._replace(freed=()))
        return report._replace(output=StepOutput(), scheduled=())

    def _send(self, message: object) -> None:
        data = wire.frame(message)
        with self._sending, suppress(OSError):  # the heartbeat's thread then ends the process
            self._front.sendall(data)
