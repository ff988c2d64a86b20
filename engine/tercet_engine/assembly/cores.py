"""Holds what computes a model: a step thread and any workers, or else its replicas."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

import trio

from tercet_engine.assembly.assembler import Assembler
from tercet_engine.disk_cache.description_cache import read_description
from tercet_engine.distributed.replicas import Replicas
from tercet_engine.distributed.supervisor import Supervisor
from tercet_engine.loading.backends import wants_gpu
from tercet_engine.loading.memory.budget import BUDGET, Claim
from tercet_engine.loading.memory.estimates import estimate
from tercet_engine.loading.spec import MemoryProfile
from tercet_engine.runtime.commands import Stop
from tercet_engine.runtime.core import Core
from tercet_engine.types.errors import EngineStoppedError
from tercet_engine.types.images import Tile

_FLUSH_SECONDS = 15


@asynccontextmanager
async def open_core(
    assembler: Assembler, claim: Claim
) -> AsyncIterator[tuple[Core, MemoryProfile]]:
    async with AsyncExitStack() as stack:
        nursery, supervisor = await stack.enter_async_context(_open_nursery()), None

        def is_recovering() -> bool:
            return supervisor is not None and supervisor.recovering

        def blocks_written() -> int:
            """At least these. New workers begin with an empty cache."""
            statistics = bridge.statistics()
            return 0 if is_recovering() else statistics.blocks_held + statistics.blocks_cached

        async def run_vision_stage(stage: int, tile: Tile) -> Tile:
            bridge.check_running()
            return await bridge.run_between_steps(
                partial[Tile](device.run_vision_stage, stage, tile)
            )

        async with BUDGET.loading(claim) as reserved:
            assembler.spec = assembler.spec._replace(reserved=reserved)
            device: Any
            if assembler.spec.options.has_workers:
                supervisor = Supervisor(assembler.spec, device := assembler.remote_device())
                profile = await nursery.start(supervisor.run)
            else:
                profile, device = await trio.to_thread.run_sync(assembler.load_in_this_process)
                await trio.lowlevel.checkpoint_if_cancelled()
            bridge, prefixes = assembler.assemble(profile, device)
            if supervisor:
                supervisor.attach(bridge)
            stack.enter_context(BUDGET.holding(claim, assembler.spec, profile, blocks_written))
        nursery.start_soon(bridge.run)
        if prefixes:
            nursery.start_soon(prefixes.run)
            if supervisor:  # its workers have the blocks that are still to be saved
                supervisor.scope.shield, supervisor.on_changed_files = True, prefixes.disable
        flush = prefixes.flush if prefixes else trio.lowlevel.checkpoint
        try:
            lease = (prefixes or bridge).lease
            yield Core(bridge, lease, run_vision_stage, flush, is_recovering), profile
        finally:
            if prefixes:
                await prefixes.aclose()
            if supervisor:
                supervisor.scope.shield = False
            bridge.post(Stop())
            device = None  # or an `Engine` that lives on would keep the model


@asynccontextmanager
async def open_replicas(
    assembler: Assembler, claim: Claim
) -> AsyncIterator[tuple[Core, MemoryProfile]]:
    """The profile is the first replica's."""
    spec, check = assembler.spec, trio.from_thread.check_cancelled
    one = spec.options.model_copy(update={"replicas": 1})
    size = await trio.to_thread.run_sync(estimate, spec.model, one, check, read_description)
    replicas = Replicas(spec, claim, size, on_gpu=await trio.to_thread.run_sync(wants_gpu, one))
    async with _open_nursery() as nursery:
        await nursery.start(replicas.run)
        try:
            await replicas.resize(spec.options.replicas or 1)
            assert replicas.first is not None
            calls = replicas.run_vision_stage, replicas.flush, replicas.is_recovering
            yield Core(replicas, replicas.lease, *calls), replicas.first.profile
        finally:
            try:
                with trio.move_on_after(_FLUSH_SECONDS, shield=True):
                    await replicas.flush()
            finally:
                replicas.post(Stop())


@asynccontextmanager
async def _open_nursery() -> AsyncIterator[trio.Nursery]:
    """Its tasks are cancelled when the block ends. A lone error is raised without a group."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        error = _without_consequences(group)
    else:
        return
    raise error


def _without_consequences(group: BaseExceptionGroup[BaseException]) -> BaseException:
    """Drop what only follows from the first error: cancellations, and copies of it."""
    first, *rest = sorted(group.exceptions, key=lambda error: isinstance(error, trio.Cancelled))

    def is_consequence(error: BaseException) -> bool:
        copy = isinstance(error, EngineStoppedError) and error.args == first.args
        return copy or isinstance(error, trio.Cancelled)

    others = group.derive(rest).split(is_consequence)[1] if rest else None
    return group.derive([first, *others.exceptions]) if others else first
