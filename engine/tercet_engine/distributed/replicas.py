"""Keeps a model's replicas running. To the engine they are one step thread, which never dies."""

import logging
import math
import time
from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import trio

from tercet_engine.distributed.dispatch import Dispatcher, Replica
from tercet_engine.distributed.replica_link import Freed, Link, Loaded, open_link
from tercet_engine.loading.machine import available_cores
from tercet_engine.loading.memory.amounts import Estimate, Reserved
from tercet_engine.loading.memory.budget import BUDGET, Claim
from tercet_engine.loading.spec import LoadSpec, MemoryProfile
from tercet_engine.runtime.commands import Command, Report, Stop
from tercet_engine.runtime.leases import Leases
from tercet_engine.types.errors import (
    EngineStoppedError,
    GenerationError,
    LoadError,
    WorkersLostError,
    leaves,
    one_line,
)
from tercet_engine.types.images import Tile
from tercet_engine.types.options import EngineOptions
from tercet_engine.types.statistics import ReplicaStatus, Statistics

logger = logging.getLogger(__name__)

PAUSES = (0, 1, 4, 15, 60)
"""Seconds after each failed start in a row. After the last, a model with no replica has failed."""

_STEPS_TO_LOAD = 10  # in step timeouts, beyond three times the first load
_HANDOVER_POLL_SECONDS = 0.01


@dataclass(eq=False)
class _Slot:
    """A place for one replica, which is filled again whenever it dies."""

    index: int
    options: EngineOptions
    claim: Claim = field(default_factory=Claim)
    link: Link | None = None
    replica: Replica | None = None
    has_begun: bool = False
    has_served: bool = False
    """Whether its latest replica became ready."""
    error: LoadError | None = None
    settled: trio.Event = field(default_factory=trio.Event)
    """Its first replica is ready, or has failed to load."""
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    ended: trio.Event = field(default_factory=trio.Event)


class Replicas(Leases):
    """`estimate` is of one replica's memory."""

    def __init__(self, spec: LoadSpec, claim: Claim, estimate: Estimate, *, on_gpu: bool) -> None:
        super().__init__()
        self.first: Loaded | None = None
        """Every later one must match it."""
        self._spec, self._claim, self._estimate, self._on_gpu = spec, claim, estimate, on_gpu
        self._dispatcher = Dispatcher(self._deliver)
        self._slots: list[_Slot] = []
        self._resizing = trio.Lock()
        self._load_seconds = math.inf  # the first load may be a download
        self._outbox, self._commands = trio.open_memory_channel[Command](math.inf)

    def post(self, command: Command) -> None:
        if self._stop_message is None:
            self._outbox.send_nowait(command)

    def statistics(self) -> Statistics:
        return self._dispatcher.statistics()

    def block_counts(self) -> Mapping[int, int]:
        counts: list[Any] = [each.report.block_counts for each in self._dispatcher.replicas]
        return ChainMap(*counts)

    @property
    def step_seconds(self) -> float:
        """The shortest, as the model is stuck only if all are."""
        now, ready = time.perf_counter(), self._dispatcher.replicas
        return min((now - r.reported_at if r.report.busy else 0 for r in ready), default=0)

    def is_recovering(self) -> bool:
        return not self._dispatcher.replicas

    def status(self) -> list[ReplicaStatus]:
        found = []
        for slot in self._slots:
            name, replica = slot.link.name if slot.link else f"replica {slot.index}", slot.replica
            state = "loading" if not replica else "leaving" if replica.is_leaving else "ready"
            found.append(ReplicaStatus(name, state, len(replica.entries) if replica else 0))
        return found

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Hold the replicas until `Stop` is posted. Cancellation does not end it."""
        with self._running:
            try:
                async with trio.open_nursery() as self._nursery:
                    self._nursery.start_soon(self._watch_readers)
                    task_status.started()
                    while not isinstance(command := await self._commands.receive(), Stop):
                        self._dispatcher.handle(command)
                        del command  # it may hold a large prompt
                    self._running.cancel()
            except* Exception as group:
                self._failure = leaves(group)[0]
        self._end()

    async def resize(self, count: int) -> None:
        """Returns once the new ones are ready. If a new one cannot load, the others stay.

        Those whose share of the cores changes are replaced too, once the new ones are ready.
        """
        async with self._resizing:
            self.check_running()
            await self._remove(sorted(self._slots, key=lambda s: (not s.replica, s.index))[count:])
            indexes = [*dict.fromkeys([*(slot.index for slot in self._slots), *range(count)])]
            wanted = {index: self._options_of(index, count) for index in indexes[:count]}
            stale = [slot for slot in self._slots if slot.options != wanted[slot.index]]
            kept = {slot.index for slot in self._slots if slot not in stale}
            new = [_Slot(index, options) for index, options in wanted.items() if index not in kept]
            self._slots += new
            try:
                # The first downloads the model, and prepares it for the others.
                for batch in (new,) if self.first else (new[:1], new[1:]):
                    await self._fill(batch)
            except BaseException:
                stale = new
                raise
            finally:
                await self._remove(stale)

    async def run_vision_stage(self, stage: int, tile: Tile) -> Tile:
        for _ in range(2):
            while not (links := self._links_by_load()):
                self.check_running()
                await trio.sleep(_HANDOVER_POLL_SECONDS)
            with suppress(WorkersLostError):
                result: Tile = await links[0].call("run_vision_stage", stage, tile)
                return result
        raise GenerationError("two replicas failed on its image")

    async def flush(self) -> None:
        async with trio.open_nursery() as nursery:
            for slot in self._slots:
                nursery.start_soon(_flush, slot)

    def _links_by_load(self) -> list[Link]:
        ready = [(slot.link, slot.replica) for slot in self._slots]
        loads = {link: len(r.entries) for link, r in ready if link and r and not r.is_leaving}
        return sorted(loads, key=loads.__getitem__)

    def _deliver(self, report: Report) -> None:
        self._feed(report, sum(each.report.output.replies for each in self._dispatcher.replicas))

    def _options_of(self, index: int, count: int) -> EngineOptions:
        """On this machine, each gets its own GPUs, or its share of the cores."""
        options, own = self._spec.options, dict[str, Any](replicas=None)
        if self._on_gpu and not options.ray:
            first = int(options.device.partition(":")[2] or 0)
            own["device"] = f"cuda:{first + index * options.tp}"
        elif not options.ray:
            own["threads"] = options.threads or max(available_cores() // (count * options.tp), 1)
        return options.model_copy(update=own)

    async def _fill(self, slots: list[_Slot]) -> None:
        for slot in slots:
            self.check_running()
            self._nursery.start_soon(self._keep_filled, slot)
            slot.has_begun = True
        for slot in slots:
            await slot.settled.wait()
            if slot.ended.is_set():
                raise slot.error or EngineStoppedError("the engine has closed")

    async def _remove(self, slots: Sequence[_Slot]) -> None:
        """Their requests move to the others first."""
        with trio.CancelScope(shield=True):
            for replica in (slot.replica for slot in slots if slot.replica):
                self._dispatcher.hand_over(replica)
            for slot in slots:
                while slot.replica and slot.replica.entries:  # noqa: ASYNC110 (it takes one step)
                    await trio.sleep(_HANDOVER_POLL_SECONDS)
                await _flush(slot)
                slot.scope.cancel()
                if slot.has_begun:
                    await slot.ended.wait()
                self._slots.remove(slot)

    async def _keep_filled(self, slot: _Slot) -> None:
        failures = 0
        try:
            with slot.scope:
                while True:
                    try:
                        await self._hold_replica(slot)
                    except* (LoadError, WorkersLostError, OSError) as group:
                        fault = leaves(group)[0]
                    failures = 0 if slot.has_served else failures + 1
                    if not slot.settled.is_set() and (isinstance(fault, LoadError) or failures > 2):
                        slot.error = (
                            fault if isinstance(fault, LoadError) else LoadError(str(fault))
                        )
                        return
                    if failures >= len(PAUSES) and self.is_recovering():
                        self.fail(WorkersLostError(f"no replica can start: {one_line(fault)}"))
                    logger.warning("replacing replica %d: %s", slot.index, one_line(fault))
                    await trio.sleep(PAUSES[min(failures, len(PAUSES) - 1)])
        finally:
            slot.settled.set()
            slot.ended.set()

    async def _hold_replica(self, slot: _Slot) -> None:
        """This ends only by raising, and by then the replica is gone."""
        slot.has_served, reserved = False, Reserved()
        async with AsyncExitStack() as held:
            loading = await held.enter_async_context(AsyncExitStack())
            if not (slot.options.ray and self.first):  # on this machine, they load in turn
                reserved = await loading.enter_async_context(BUDGET.loading(self._claim))
            opening = open_link(f"replica {slot.index}", slot.options)
            slot.link = link = await held.enter_async_context(opening)
            held.callback(self._vacate, slot)
            profile = await self._load(slot, link, reserved)
            slot.replica = replica = Replica(link.send, profile.max_running, profile.blocks)
            written = partial(_blocks_written, replica)
            held.enter_context(BUDGET.holding(slot.claim, self._spec, profile, written))
            await loading.aclose()
            self._claim.size += slot.claim.size
            link.on_message = partial(self._on_message, replica)
            link.expect_heartbeats()
            self._dispatcher.join(replica)
            logger.info("%s is ready", link.name)
            slot.has_served = True
            slot.settled.set()
            await trio.sleep_forever()

    async def _load(self, slot: _Slot, link: Link, reserved: Reserved) -> MemoryProfile:
        """On a CPU, it leaves room for the replicas that are still to load."""
        later = [] if self._on_gpu else [s for s in self._slots if not (s.replica or s is slot)]
        reserved = replace(
            reserved, later_models=[*[self._estimate] * len(later), *reserved.later_models]
        )
        began, options = trio.current_time(), slot.options.model_copy(update={"ray": None})
        with trio.move_on_after(self._load_seconds) as timeout:
            loaded: Loaded = await link.call("load", self._spec.model, options, reserved)
        if timeout.cancelled_caught:
            raise WorkersLostError(f"{link.name} took over {self._load_seconds:.0f} s to load")
        if self.first is None:
            self.first, seconds = loaded, trio.current_time() - began
            self._load_seconds = 3 * seconds + max(_STEPS_TO_LOAD * options.step_timeout, 60)
        if loaded.fingerprint != self.first.fingerprint:
            raise LoadError(f"{link.name} has other weights than the first replica had")
        if loaded.context < self.first.context:
            raise LoadError(
                f"{link.name} has memory for a context of only {loaded.context} tokens, not "
                f"{self.first.context}; lower --max-context or --kv-cache-tokens"
            )
        return loaded.profile

    def _vacate(self, slot: _Slot) -> None:
        replica, slot.replica, slot.link = slot.replica, None, None
        if replica:
            self._claim.size -= slot.claim.size
            self._dispatcher.on_lost(replica)

    def _on_message(self, replica: Replica, message: Report | Freed) -> None:
        if replica not in self._dispatcher.replicas:
            return
        if isinstance(message, Freed):
            self._dispatcher.on_freed(replica, message.request_id)
        else:
            self._dispatcher.on_report(replica, message)


def _blocks_written(replica: Replica) -> int:
    return replica.report.statistics.blocks_held + replica.report.statistics.blocks_cached


async def _flush(slot: _Slot) -> None:
    if slot.replica and slot.link and slot.options.kv_disk_bytes:
        with suppress(WorkersLostError):
            await slot.link.call("flush")
