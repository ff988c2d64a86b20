"""Failure has a size. Each fault is injected through the runner's interface."""

import time
from functools import partial

import pytest
import torch
import trio
from safetensors.torch import load_file, save_file

from tercet_engine import EngineStoppedError, GenerationError, Sampling, open_engine
from tercet_engine.types.errors import DeviceLostError
from tercet_kernels.cpu.backend import CpuBackend
from tests.helpers import complete, together, until
from tests.support.tiny_model import write_tiny_model

pytestmark = pytest.mark.usefixtures("loop")

POISON = 99
PROMPTS = [[10 + index] * (5 + 9 * index) for index in range(7)]


async def attempt(engine, prompt):
    try:
        return (await complete(engine, prompt, seed=1, max_tokens=40, ignore_eos=True)).token_ids
    except (GenerationError, EngineStoppedError) as error:
        return error


async def crowd(engine, prompts):
    return await together(*(partial(attempt, engine, prompt) for prompt in prompts))


@pytest.fixture
async def expected(tiny, loop):
    async with open_engine(tiny) as engine:
        return await crowd(engine, PROMPTS)


async def test_a_step_that_raises_costs_only_the_request_that_fails_alone(tiny, expected, steps):
    def fail(plan):
        if any(POISON in chunk.request.prompt and len(chunk.output) >= 20 for chunk in plan):
            raise IndexError("516 blocks in a table of 512")

    steps.before = fail
    async with open_engine(tiny) as engine:
        *before, error, last = await crowd(engine, [*PROMPTS[:-1], [POISON], PROMPTS[-1]])
        assert engine.statistics().blocks_held == 0
    assert [*before, last] == expected
    assert isinstance(error, GenerationError)
    assert "516 blocks" in str(error)


async def test_a_step_that_fails_only_in_company_costs_nothing(tiny, expected, steps):
    failures = []

    def fail(plan):
        if len(plan) > 2:
            failures.append(plan)
            raise RuntimeError("too wide")

    steps.before = fail
    async with open_engine(tiny) as engine:
        assert await crowd(engine, PROMPTS) == expected
    assert failures


async def test_running_out_of_memory_shrinks_the_step_and_costs_nothing(tiny, expected, steps):
    failures = []

    def fail(plan):
        if sum(len(chunk.token_ids) for chunk in plan) > 3:
            failures.append(plan)
            raise MemoryError

    steps.before = fail
    async with open_engine(tiny) as engine:
        assert await crowd(engine, PROMPTS) == expected
    assert 0 < len(failures) < 30  # it keeps to the smaller steps


async def test_steps_grow_back_after_running_out_of_memory_though_the_engine_stays_busy(
    tiny, steps
):
    def fail(plan):
        if len(steps.plans) == 1:
            raise MemoryError

    steps.before = fail
    async with open_engine(tiny, step_tokens=4) as engine:
        await complete(engine, [5] * (2 * 256 + 4 * 100), max_tokens=1)
    assert [chunk.rows for [chunk] in steps.plans] == [4] + [2] * 256 + [4] * 100


async def test_steps_are_whole_again_once_what_ran_out_of_memory_has_ended(tiny, steps):
    def fail(plan):
        if POISON in plan[0].request.prompt and plan[0].rows > 1:
            raise MemoryError

    steps.before = fail
    async with open_engine(tiny, max_running=1) as engine:
        async with engine.generate_batch(
            [[POISON] * 8, [5] * 200], Sampling(max_tokens=1)
        ) as stream:
            assert len([piece async for piece in stream]) == 2
    assert [chunk.rows for [chunk] in steps.plans] == [8, 4, 2, *[1] * 8, 200]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
async def test_logits_that_are_not_finite_fail_only_their_request(tmp_path, backend):
    path = write_tiny_model(tmp_path) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weights["model.embed_tokens.weight"][POISON] = torch.nan
    weights["lm_head.weight"][POISON] = 0
    save_file(weights, path)

    async def greedy(engine, prompt):
        return (await complete(engine, prompt, temperature=0, max_tokens=8)).token_ids

    async def poisoned(engine):
        with pytest.raises(GenerationError, match="not finite"):
            await greedy(engine, [5] * 20 + [POISON] * 20)

    async with open_engine(tmp_path, backend=backend, kv_cache_tokens=128) as engine:
        alone = await greedy(engine, [5] * 18)
        beside, _ = await together(partial(greedy, engine, [5] * 18), partial(poisoned, engine))
        assert beside == alone == await greedy(engine, [5] * 18)


async def outcome_of_a_fatal_fault(nursery, tiny, **options):
    """What a request is told, and what the engine's own block raises."""
    told = []

    async def request(engine):
        told.append(await attempt(engine, [5]))

    async def serve():
        async with open_engine(tiny, **options) as engine:
            nursery.start_soon(request, engine)
            await trio.sleep_forever()

    with pytest.raises(EngineStoppedError) as raised:
        await serve()
    await until(lambda: told)
    assert isinstance(told[0], EngineStoppedError)
    return str(told[0]), str(raised.value)


async def test_a_lost_device_ends_every_request_and_the_engine(nursery, tiny, steps):
    def fail(plan):
        raise DeviceLostError("illegal memory access")

    steps.before = fail
    messages = await outcome_of_a_fatal_fault(nursery, tiny)
    assert messages == ("the engine failed: illegal memory access",) * 2


async def test_a_hung_step_is_abandoned_at_the_step_timeout(nursery, tiny, steps):
    with steps.held():
        messages = await outcome_of_a_fatal_fault(nursery, tiny, step_timeout=0.2)
    assert messages == ("the engine failed: a step took over 0.2 s",) * 2


async def test_an_error_that_sticks_to_the_device_ends_the_engine(
    nursery, tiny, steps, monkeypatch
):
    def fail(_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nand a hint")

    steps.before = fail
    monkeypatch.setattr(CpuBackend, "synchronize", fail)
    for message in await outcome_of_a_fatal_fault(nursery, tiny):
        assert message.endswith("is lost: CUDA error: an illegal memory access was encountered")


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("tried"), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED when")]
)
async def test_a_device_that_is_out_of_memory_costs_nothing(
    tiny, expected, monkeypatch, caplog, error
):
    sample = CpuBackend.sample

    def fail(backend, logits, draws):
        if len(draws) > 3:
            raise error
        return sample(backend, logits, draws)

    monkeypatch.setattr(CpuBackend, "sample", fail)
    async with open_engine(tiny) as engine:
        assert await crowd(engine, PROMPTS) == expected
    assert "ran out of memory" in caplog.text


async def test_an_event_loop_that_stood_still_is_not_taken_for_a_hung_step(tiny, steps):
    async with open_engine(tiny, step_timeout=1) as engine, trio.open_nursery() as nursery:
        with steps.held():
            nursery.start_soon(partial(complete, engine, [5], max_tokens=3))
            await steps.begun(1)
            time.sleep(1.2)  # noqa: ASYNC251 (as when the process is suspended)
            await trio.sleep(0.01)
        assert len(await attempt(engine, [5])) == 40
