"""The engine outside Trio."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tercet_engine import (
    BlockingEngine,
    EngineStoppedError,
    InvalidRequestError,
    LoadError,
    Sampling,
    open_engine,
)

SHORT = Sampling(max_tokens=8, ignore_eos=True, seed=1)
ENDLESS = Sampling(max_tokens=10**6, ignore_eos=True)


def test_it_generates_streams_and_batches_from_any_thread_and_inside_asyncio(tiny):
    async def in_a_notebook():
        return engine.generate("a", SHORT)

    with BlockingEngine(tiny, max_running=4) as engine:
        reply = engine.generate("a", SHORT)
        assert (len(reply.token_ids), reply.finish_reason) == (8, "length")
        assert "".join(piece.text for piece in engine.stream("a", SHORT)) == reply.text
        assert asyncio.run(in_a_notebook()) == reply
        with ThreadPoolExecutor(3) as pool:
            alone = [*pool.map(lambda prompt: engine.generate(prompt, SHORT).text, "abc")]
        assert [each.text for each in engine.generate_batch([*"abc"], SHORT)] == alone
        with pytest.raises(InvalidRequestError, match="empty"):
            engine.generate("")
    with pytest.raises(EngineStoppedError, match="closed"):
        engine.generate("a")
    assert "tercet" not in [thread.name for thread in threading.enumerate()]


def test_ctrl_c_and_a_dropped_stream_each_free_the_only_place(tiny, steps, request):
    # A shell starts a background job with this signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with BlockingEngine(tiny, max_running=1) as engine:
        next(engine.stream("a", ENDLESS))
        assert engine.generate("a", SHORT).token_ids

        def interrupt(plan):
            steps.before = lambda plan: None
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        steps.before = interrupt
        with pytest.raises(KeyboardInterrupt):
            engine.generate("b", ENDLESS)
        assert engine.generate("a", SHORT).token_ids
    assert max(len(chunk.output) for plan in steps.plans for chunk in plan) < 1000


def test_it_embeds(minilm):
    with BlockingEngine(minilm) as engine:
        assert [*map(len, engine.embed(["a", "b"], dimensions=8).vectors)] == [8, 8]


def test_a_failed_load_raises_its_own_error(tmp_path):
    with pytest.raises(LoadError, match=r"config\.json"):
        BlockingEngine(tmp_path)


def test_open_engine_says_what_to_do_outside_trio(tiny):
    async def from_asyncio():
        async with open_engine(tiny):
            pass

    with pytest.raises(RuntimeError, match=r"trio\.run.*BlockingEngine"):
        asyncio.run(from_asyncio())
    with pytest.raises(TypeError, match=r"async with.*BlockingEngine"), open_engine(tiny):
        pass


def test_awaiting_open_engine_says_what_to_do(tiny):
    async def in_a_notebook():
        await open_engine(tiny)

    with pytest.raises(TypeError, match=r"async with.*BlockingEngine"):
        asyncio.run(in_a_notebook())
