"""The engine outside Trio."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tercet_engine import (
    BlockingEngine,
    Chat,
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


def test_each_prompt_of_a_batch_has_its_own_sampling_and_is_named_in_its_error(tiny):
    messages = [{"role": "user", "content": "b"}]
    prompts = ["a", messages, [5, 6]]
    samplings = [replace(SHORT, n=2), replace(SHORT, max_tokens=3), replace(SHORT, temperature=0)]
    with BlockingEngine(tiny) as engine:
        replies = engine.generate_batch(prompts, samplings)
        pairs = zip(["a", Chat(messages), [5, 6]], samplings, strict=True)
        alone = [reply for prompt, each in pairs for reply in engine.generate_batch([prompt], each)]
        assert [each.token_ids for each in replies] == [each.token_ids for each in alone]
        assert [each.index for each in replies] == [0, 1, 2, 3]
        assert engine.generate_batch(messages, samplings[1])[0].text == replies[2].text
        for bad, sampling in ("", SHORT), ("a", Sampling(logit_bias={10**6: 1})):
            with pytest.raises(InvalidRequestError, match="prompt index 2") as raised:
                engine.generate_batch(["a", "b", bad], [SHORT, SHORT, sampling])
            assert raised.value.index == 2
        with pytest.raises(InvalidRequestError, match="1 entries, for 3 prompts"):
            engine.generate_batch(prompts, [SHORT])


def test_a_penalty_counts_only_the_last_tokens(tiny):
    greedy = Sampling(max_tokens=24, ignore_eos=True, temperature=0)
    with BlockingEngine(tiny) as engine:
        prompt = engine.tokenize("the fox and the dog")
        rewarded = replace(greedy, repetition_penalty=0.001)
        for window in 1, 3:
            reply = engine.generate(prompt, replace(rewarded, repeat_last_n=window)).token_ids
            for at, token in enumerate(reply):
                before = [*prompt, *reply[:at]]
                plain = engine.generate(before, replace(greedy, max_tokens=1)).token_ids
                assert token in (*before[-window:], *plain)
        off = replace(rewarded, repeat_last_n=0)
        assert engine.generate(prompt, off) == engine.generate(prompt, greedy)
