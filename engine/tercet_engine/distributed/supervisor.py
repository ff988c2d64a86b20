"""Keeps a model's workers running. At any fault, the whole group is replaced."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import trio

from tercet_engine.distributed.group import RemoteDevice, Worker, WorkerGroup
from tercet_engine.distributed.heartbeat import listen
from tercet_engine.distributed.launching import launch
from tercet_engine.loading.memory.amounts import Reserved
from tercet_engine.loading.spec import LoadSpec, MemoryProfile
from tercet_engine.runtime.bridge import Bridge
from tercet_engine.runtime.commands import Resume
from tercet_engine.types.errors import LoadError, MtpHeadError, WorkersLostError, leaves, one_line

logger = logging.getLogger(__name__)

PAUSES = (0, 0, 1, 4)
"""Seconds before each new group. After one more failure in a row, the model has failed."""

_PROVEN_SECONDS = 600  # an idle group that lasts this long also resets the failure count
_STEPS_TO_START = 5  # in step timeouts: for the rendezvous, compiling and graph capture
_LEAST_START_SECONDS = 30

T = TypeVar("T")


class Supervisor:
    def __init__(self, spec: LoadSpec, device: RemoteDevice) -> None:
        self.device = device
        self.recovering = True
        self.scope = trio.CancelScope()
        """It holds the workers, so that they can be shielded while they are still needed."""
        self.on_changed_files: Callable[[], None] = lambda: None
        """Called before a group takes over whose KV blocks may differ from the first group's."""
        self._spec = spec
        self._options = spec.options
        self._step_timeout = step_timeout = spec.options.step_timeout
        self._profile: MemoryProfile | None = None
        self._bridge: Bridge | None = None
        self._hang = trio.Event()
        self._failures = 0
        self._progress = 0, 0  # steps and ended replies, at the last failure
        self._identity: tuple[bytes, str] | None = None
        self._start_seconds = max(_STEPS_TO_START * step_timeout, _LEAST_START_SECONDS)
        self._load_seconds = math.inf  # the first load may be a download

    def attach(self, bridge: Bridge) -> None:
        """From now on the step thread has the device, and a hung step is the workers' fault."""
        self._bridge, bridge.on_hang = bridge, lambda _: self._hang.set()

    async def run(self, task_status: trio.TaskStatus[MemoryProfile]) -> None:
        """`nursery.start` returns the memory profile once the first group has loaded.

        Raises:
            LoadError: if no group ever does.
        """
        with self.scope:
            await self._hold_groups(task_status)

    async def _hold_groups(self, task_status: trio.TaskStatus[MemoryProfile]) -> None:
        while True:
            try:
                await self._hold_group(task_status)
            except* Exception as group:
                faults = leaves(group)
            load_errors = [fault for fault in faults if isinstance(fault, LoadError)]
            if self._profile is None and load_errors:
                if not isinstance(load_errors[0], MtpHeadError):
                    raise load_errors[0]
                self._spec = self._spec.without_mtp_head(load_errors[0])
                continue
            reasons = "; ".join(dict.fromkeys(map(one_line, faults)))
            self._failures = 1 if self._has_served() else self._failures + 1
            if self._failures > len(PAUSES):
                break
            logger.warning("replacing the workers: %s", reasons)
            await trio.sleep(PAUSES[self._failures - 1])
        message = f"the workers failed {self._failures} times in a row; last, {reasons}"
        if self._bridge is None:
            raise LoadError(message) from faults[0]
        self._bridge.fail(WorkersLostError(message))

    async def _hold_group(self, task_status: trio.TaskStatus[MemoryProfile]) -> None:
        """This ends only by raising, and by then the workers are gone."""
        names = [f"worker {rank}" for rank in range(self._options.tp)]
        async with launch("tercet_engine.distributed.worker", names, self._options) as workers:
            group = WorkerGroup(workers)
            logger.info("started %s", ", ".join(worker.name for worker in workers))
            try:
                async with trio.open_nursery() as nursery:
                    for worker in workers:
                        nursery.start_soon(self._listen, worker, worker is workers[0])
                    await self._load(group, task_status)
                    await self._wait_for_hang()
            finally:
                group.close()

    async def _load(self, group: WorkerGroup, task_status: trio.TaskStatus[MemoryProfile]) -> None:
        began, earlier = trio.current_time(), self._profile
        identities = await _within(self._load_seconds, "load", partial(group.load, self._spec))
        if len(identities | {*filter(None, [self._identity])}) > 1:
            raise LoadError(
                "the weights or the kind of device differ between workers, or have changed"
            )
        seconds = trio.current_time() - began
        self._profile = await _within(self._start_seconds, "start", partial(group.start, earlier))
        if earlier is None:
            [self._identity] = identities
            self._load_seconds = self._start_seconds + 3 * seconds
            self._spec = self._spec._replace(reserved=Reserved())  # its room is kept for it
            # Or a cluster that has lost its GPUs would place the next group on CPUs.
            self._options = self._spec.options.model_copy(update={"device": self._identity[1]})
        elif earlier.block_salts != group.block_salts:
            self.on_changed_files()
        if self._bridge is None:
            self.device.attach(group)
        else:
            self._bridge.post(Resume(partial(self.device.attach, group)))
            logger.info("recovered")
        if earlier is None:
            task_status.started(self._profile)

    async def _wait_for_hang(self) -> None:
        self.recovering, self._hang = False, trio.Event()
        try:
            with trio.move_on_after(_PROVEN_SECONDS):
                await self._hang.wait()
            if not self._hang.is_set():
                self._failures = 0
                await self._hang.wait()
        finally:
            self.recovering = True
        raise WorkersLostError(f"a step took over {self._step_timeout:g} s")

    def _has_served(self) -> bool:
        """Whether steps have run, and a reply has ended, since the last failure."""
        if self._bridge is None:
            return False
        before = self._progress
        self._progress = self._bridge.statistics().steps, self._bridge.replies_ended
        return all(now > then for now, then in zip(self._progress, before, strict=True))

    async def _listen(self, worker: Worker, is_first: bool) -> None:
        level = logging.NOTSET if is_first else logging.ERROR
        await listen(worker.name, worker.heartbeat, lambda: self._step_timeout, level)


async def _within(seconds: float, what: str, work: Callable[[], T]) -> T:
    """A worker's heartbeat continues while its main thread hangs, so this has its own timeout."""
    with trio.move_on_after(seconds):
        return await trio.to_thread.run_sync(work, abandon_on_cancel=True)
    raise WorkersLostError(f"they took over {seconds:.0f} s to {what}")
