"""The engine under asyncio."""

import asyncio
import threading

import pytest

from tercet_engine import AsyncioEngine, BlockingEngine, EngineStoppedError, LoadError, Sampling

SHORT = Sampling(max_tokens=8, ignore_eos=True, seed=1)
ENDLESS = Sampling(max_tokens=10**6, ignore_eos=True)
MESSAGES = [{"role": "user", "content": "a"}]


def test_it_has_the_blocking_engines_methods_and_replies(tiny):
    with BlockingEngine(tiny) as blocking:
        expected, tokens = blocking.generate(MESSAGES, SHORT), blocking.tokenize(MESSAGES)
        assert blocking.statistics().blocks_total
    assert {name for name in dir(BlockingEngine) if name[0] != "_"} <= {*dir(AsyncioEngine)}

    async def main():
        async with AsyncioEngine(tiny) as engine:
            assert await engine.generate(MESSAGES, SHORT) == expected
            assert await engine.generate_batch([MESSAGES], [SHORT]) == [expected]
            assert await engine.tokenize(MESSAGES) == tokens
            pieces = [piece.text async for piece in engine.stream(MESSAGES, SHORT)]
            assert "".join(pieces) == expected.text
        with pytest.raises(EngineStoppedError, match="closed"):
            await engine.generate("a")
        with pytest.raises(LoadError, match="config"):
            await AsyncioEngine(tiny.parent).__aenter__()

    asyncio.run(main())
    assert "tercet" not in [thread.name for thread in threading.enumerate()]


def test_a_cancelled_task_frees_its_request_wherever_it_waits(tiny, steps):
    async def read(stream, pause):
        async for _ in stream:
            await asyncio.sleep(pause)

    async def main():
        async with AsyncioEngine(tiny, max_running=1) as engine:
            kept = [engine.stream("a", ENDLESS) for _ in range(2)]
            for work in engine.generate("a", ENDLESS), read(kept[0], 0), read(kept[1], 1000):
                task, before = asyncio.ensure_future(work), len(steps.plans)
                while len(steps.plans) < before + 20:  # noqa: ASYNC110 (another thread counts them)
                    await asyncio.sleep(0.002)
                task.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await task
                assert (await engine.generate("a", SHORT)).token_ids

    steps.before = lambda plan: threading.Event().wait(0.002)
    asyncio.run(main())
    assert max(len(chunk.output) for plan in steps.plans for chunk in plan) < 1000


def test_a_stream_that_is_kept_but_not_read_gives_way(tiny, steps):
    async def main():
        async with AsyncioEngine(tiny, max_running=1) as engine:
            await anext(kept := engine.stream("a", ENDLESS))
            assert (await engine.generate("b", SHORT)).token_ids
            await kept.aclose()

    asyncio.run(main())
    assert max(len(chunk.output) for plan in steps.plans for chunk in plan) < 1000
