"""Several engines in one program share its memory."""

from collections import Counter
from contextlib import AsyncExitStack

import pytest
import trio

from tercet_engine import BlockingEngine, NotEnoughMemoryError, open_engine
from tercet_engine.loading.memory import sizing
from tercet_engine.loading.memory.amounts import Estimate, device_id
from tercet_engine.loading.memory.budget import BUDGET, Claim
from tercet_engine.opening import estimate_memory, open_with_claim
from tests.helpers import complete, until

MIB = 2**20
CPU = device_id("cpu")
TOKENS_PER_MIB = 4096  # in the tiny model's cache


@pytest.fixture(autouse=True)
def room(monkeypatch):
    """100 MiB beside the working memory. A cache that has not been written takes none of it."""
    monkeypatch.setattr(sizing, "available_memory", lambda: sizing._WORKING_BYTES + 100 * MIB)


async def unwritten():
    async with BUDGET.loading(Claim()) as reserved:
        return reserved.unwritten[CPU]


async def test_engines_that_open_at_once_or_in_other_threads_are_promised_the_room_once(tiny):
    async def hold():
        async with open_engine(tiny) as engine:
            sizes.append(round(engine.kv_cache_bytes / MIB))
            await trio.sleep_forever()

    sizes = []
    with await trio.to_thread.run_sync(BlockingEngine, tiny):
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(hold)
            await until(lambda: len(sizes) == 3)
            nursery.cancel_scope.cancel()
    assert (sizes, await unwritten()) == ([25, 12, 6], 0)


async def test_a_cache_that_is_asked_for_must_fit_beside_the_others(tiny):
    size = {"kv_cache_tokens": 60 * TOKENS_PER_MIB}
    async with open_engine(tiny, **size):
        with pytest.raises(NotEnoughMemoryError, match=r"0\.31 GiB.*0\.29 GiB is free") as refusal:
            await AsyncExitStack().enter_async_context(open_engine(tiny, **size))
    assert (refusal.value.device, refusal.value.shortfall // MIB) == (CPU, 20)
    async with open_engine(tiny, **size) as engine:
        assert engine.kv_cache_bytes == 60 * MIB


async def test_room_is_left_for_only_the_largest_on_demand_model_that_fits(tiny):
    idle = [Estimate(Counter({CPU: mib * MIB})) for mib in (20, 500, 40, 30)]
    async with open_with_claim(tiny, {}, Claim(on_demand=idle)) as engine:
        assert round(engine.kv_cache_bytes / MIB) == (100 - 40) / 2


@pytest.mark.parametrize("kind", ["auto", "int8"])
async def test_an_estimate_counts_the_cache_in_its_own_dtype(tiny, kind):
    sizes = [{"kv_cache_dtype": kind, "kv_cache_tokens": n * TOKENS_PER_MIB} for n in (30, 60)]
    half, whole = [(await estimate_memory(str(tiny), size)).least[CPU] for size in sizes]
    async with open_engine(tiny, **sizes[0]) as engine:
        assert whole - half == engine.kv_cache_bytes


async def test_what_has_been_written_is_not_counted_twice(tiny):
    async with open_engine(tiny) as engine:
        await complete(engine, [5] * TOKENS_PER_MIB, max_tokens=1)
        assert await unwritten() == engine.kv_cache_bytes - MIB


async def test_a_draft_models_cache_counts(tiny):
    async with open_engine(tiny, draft_model=tiny) as engine:
        assert round(engine.kv_cache_bytes / MIB) == (100 - 8) / 2
        assert await unwritten() == engine.kv_cache_bytes + 8 * MIB


@pytest.mark.usefixtures("forked_workers")
async def test_each_workers_cache_counts(tiny):
    async with open_engine(tiny, tp=2, kv_cache_tokens=90 * TOKENS_PER_MIB) as engine:
        assert await unwritten() == 2 * engine.kv_cache_bytes == 90 * MIB


async def test_an_encoder_must_fit_beside_the_caches(tiny, minilm):
    async with open_engine(tiny):
        with pytest.raises(NotEnoughMemoryError, match=r"needs 0\.33 GiB, and 0\.30 GiB is free"):
            await AsyncExitStack().enter_async_context(open_engine(minilm))
    estimate = await estimate_memory(minilm, {})
    assert (estimate.least[CPU] // MIB, estimate.sharing) == (64 + 86, ())
