"""The Python API."""

import json
import subprocess
import sys
import weakref
from functools import partial

import pytest
import trio

from tercet_engine import (
    Chat,
    ContextLengthError,
    EngineStoppedError,
    InvalidRequestError,
    OverloadedError,
    Sampling,
    open_engine,
)
from tercet_engine.runtime.lease import CREDIT
from tests.helpers import complete, together, until
from tests.support.tiny_model import write_tiny_model

GREEDY = {"temperature": 0, "max_tokens": 30, "ignore_eos": True}
ENDLESS = Sampling(max_tokens=30000, ignore_eos=True)
END_OF_TURN = 2


@pytest.fixture
async def engine(tiny, loop):
    async with open_engine(tiny) as engine:
        yield engine


async def test_a_real_model_answers_and_stops(smol):
    chat = Chat([{"role": "user", "content": "What is the capital of France?"}])
    async with open_engine(smol) as engine:
        reply = await complete(engine, chat, temperature=0)
    assert (reply.text, reply.end) == ("The capital of France is Paris.", ("stop", None))


async def test_a_stop_string_may_span_tokens(smol):
    async with open_engine(smol) as engine:
        reply = await complete(engine, "1, 2, 3, 4,", temperature=0, stop=" 6, 7, 8")
    assert (reply.text, reply.end) == (" 5,", ("stop", " 6, 7, 8"))


async def test_the_reference_back_end_serves_too(tiny, engine):
    expected = await complete(engine, "the fox", **GREEDY | {"max_tokens": 5})
    async with open_engine(tiny, dtype="float32") as slow:
        call = partial(complete, slow, "the fox", **GREEDY | {"max_tokens": 5})
        replies = await together(call, call)
        assert slow.backend == "reference"
    assert [reply.token_ids for reply in replies] == [expected.token_ids] * 2


@pytest.mark.parametrize(
    "settings", [{"temperature": 1e-40}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}]
)
async def test_settings_at_their_edge_give_the_greedy_reply(engine, settings):
    greedy = await complete(engine, "the fox", **GREEDY)
    reply = await complete(engine, "the fox", **GREEDY | {"temperature": 1} | settings)
    assert reply.token_ids == greedy.token_ids


async def test_a_seed_repeats_a_reply_and_no_seed_does_not(engine):
    seeds = [7, 7, 8, None, None]
    replies = [await complete(engine, "a", **GREEDY | {"temperature": 1, "seed": s}) for s in seeds]
    assert replies[0].token_ids == replies[1].token_ids
    assert len({tuple(reply.token_ids) for reply in replies}) == 4


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 5}]
)
async def test_each_penalty_makes_a_reply_more_varied(engine, penalty):
    plain = await complete(engine, "a", **GREEDY | {"max_tokens": 150})
    varied = await complete(engine, "a", **GREEDY | {"max_tokens": 150} | penalty)
    assert len(set(varied.token_ids)) > len(set(plain.token_ids))


async def test_a_batch_numbers_its_replies_by_prompt_then_by_n(engine):
    prompts, settings = [[5] * 40, [6, 7]], {"max_tokens": 4, "ignore_eos": True, "seed": 3}
    replies = {}
    async with engine.generate_batch(prompts, Sampling(n=3, **settings)) as stream:
        async for piece in stream:
            replies.setdefault(piece.index, []).extend(piece.token_ids)
    assert (stream.usage.prompt_tokens, stream.usage.completion_tokens) == (42, 24)
    assert len({tuple(reply) for reply in replies.values()}) == 6
    for index, prompt in (0, prompts[0]), (3, prompts[1]):
        assert replies[index] == (await complete(engine, prompt, **settings)).token_ids


async def test_what_ends_a_reply_is_reported(tiny):
    eager = {"logit_bias": {END_OF_TURN: 100}}
    async with open_engine(tiny, max_context=50, default_max_tokens=20) as engine:
        for prompt_length, settings, length, end in [
            (1, eager, 1, ("stop", None)),
            (1, eager | {"min_tokens": 5}, 6, ("stop", None)),
            (1, eager | {"ignore_eos": True, "max_tokens": 3}, 3, ("length", None)),
            (1, {"logit_bias": {9: 100}, "stop_token_ids": [9]}, 1, ("stop", 9)),
            (1, {"ignore_eos": True}, 20, ("length", "default_max_tokens")),
            (45, {"ignore_eos": True, "max_tokens": 100000}, 5, ("length", "context")),
        ]:
            reply = await complete(engine, [5] * prompt_length, **settings)
            assert (len(reply.token_ids), reply.end) == (length, end)


async def test_the_kv_pool_bounds_the_context(tiny):
    async with open_engine(tiny, kv_cache_tokens=64) as engine:
        reply = await complete(engine, [5] * 60, ignore_eos=True)
        assert (len(reply.token_ids), reply.end) == (4, ("length", "context"))
        with pytest.raises(ContextLengthError, match=r"it has 70 tokens.* is 64 tokens"):
            await complete(engine, [5] * 70)


async def test_defaults_come_from_the_generation_config(tmp_path, engine):
    model = write_tiny_model(tmp_path)
    (model / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    settings = {"max_tokens": 30, "ignore_eos": True, "seed": 1}
    async with open_engine(model) as narrow:
        by_default = await complete(narrow, "a", **settings)
        overridden = await complete(narrow, "a", top_k=-1, **settings)
    assert by_default.token_ids == (await complete(engine, "a", **GREEDY)).token_ids
    assert overridden.token_ids == (await complete(engine, "a", **settings)).token_ids


async def test_a_fine_tune_with_wrong_configs_stops_at_its_end_of_turn(tmp_path, caplog):
    model = write_tiny_model(tmp_path, eos_token_id=10)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [11, 12]}))
    config = model / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token": "<|endoftext|>"}))
    with caplog.at_level("INFO", "tercet_engine"):
        async with open_engine(model) as engine:
            for token in 0, END_OF_TURN, 10, 11, 12, 13:
                reply = await complete(engine, "a", logit_bias={token: 100}, max_tokens=3)
                assert reply.end[0] == ("length" if token == 13 else "stop")
    assert "<|endoftext|> (0), <|im_end|> (2)" in caplog.text


@pytest.mark.parametrize(
    ("prompt", "settings", "param"),
    [
        ("", {}, "prompt"),
        ([], {}, "prompt"),
        ([10**6], {}, "prompt"),
        (Chat([]), {}, "messages"),
        ("a", {"stop_token_ids": [-1]}, "stop_token_ids"),
        ("a", {"logit_bias": {10**6: 1}}, "logit_bias"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"max_tokens": 2.5}, "max_tokens"),
        ("a", {"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
    ],
)
async def test_a_bad_request_names_its_field(engine, prompt, settings, param):
    with pytest.raises(InvalidRequestError, match=param) as caught:
        await complete(engine, prompt, **settings)
    assert caught.value.param == param


async def test_blocks_are_back_when_the_block_exits_however_it_exits(engine):
    async def hold(leave):
        async with engine.generate("the fox", ENDLESS) as stream:
            await anext(stream)
            assert engine.statistics().blocks_held > 0
            await leave()

    async def fail():
        raise KeyError

    async def cancel():
        scope.cancel()
        await trio.lowlevel.checkpoint()

    await hold(trio.lowlevel.checkpoint)
    assert engine.statistics().blocks_held == 0
    with pytest.raises(KeyError):
        await hold(fail)
    assert engine.statistics().blocks_held == 0
    with trio.CancelScope() as scope:
        await hold(cancel)
    assert scope.cancelled_caught
    assert engine.statistics().blocks_held == 0


async def test_a_reader_that_lags_pauses_its_reply_and_gets_it_merged(engine):
    settings = GREEDY | {"max_tokens": 3 * CREDIT}
    async with engine.generate("a", Sampling(**settings)) as stream:
        await until(lambda: engine.statistics().generated_tokens >= CREDIT)
        prompt = await complete(engine, "a", **settings)
        assert engine.statistics().generated_tokens == CREDIT + 3 * CREDIT
        pieces = [piece async for piece in stream]
    assert len(pieces[0].token_ids) == CREDIT
    assert "".join(piece.text for piece in pieces) == prompt.text


async def test_cut_returns_the_text_that_was_unread_or_held_back(engine):
    [letter] = (await complete(engine, "a", logit_bias={70: 100}, max_tokens=1)).text
    held_back = Sampling(logit_bias={70: 100}, stop=letter * 1000, max_tokens=900)
    async with engine.generate("a", held_back) as stream:
        await until(lambda: engine.statistics().generated_tokens > CREDIT)
    stream.cut("deadline")
    pieces = [piece async for piece in stream]
    assert "".join(piece.text for piece in pieces) == letter * CREDIT
    assert (pieces[-1].finish_reason, pieces[-1].stop_reason) == ("length", "deadline")


async def test_a_full_queue_refuses_until_there_is_room(tiny):
    async with open_engine(tiny, max_running=1, max_waiting=1) as engine:
        async with engine.generate("a", ENDLESS):
            with pytest.raises(OverloadedError):
                await complete(engine, "c", n=2)
            async with engine.generate("b", ENDLESS):
                with pytest.raises(OverloadedError, match="the limit is 2"):
                    await complete(engine, "c")
        assert (await complete(engine, "c", n=3, **GREEDY)).end == ("length", None)


async def test_closing_the_engine_ends_the_requests_of_other_tasks(tiny):
    async def outlive(engine, task_status):
        async with engine.generate("a", ENDLESS) as stream:
            task_status.started()
            with pytest.raises(EngineStoppedError, match="closed"):
                [piece async for piece in stream]

    async with trio.open_nursery() as nursery, open_engine(tiny) as engine:
        await nursery.start(outlive, engine)
    with pytest.raises(EngineStoppedError, match="closed"):
        await complete(engine, "a")


def test_importing_the_packages_does_not_import_torch():
    check = "import sys, tercet_server.cli.commands; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


async def test_a_closed_engine_lets_go_of_its_model_at_once(tiny):
    async with open_engine(tiny) as engine:
        runner = weakref.ref(engine._core.leases._loop._runner)
        await complete(engine, "a", max_tokens=2)
    assert runner() is None


async def test_a_reader_that_has_stopped_gives_up_its_place_and_loses_nothing(tiny, loop):
    settings = GREEDY | {"max_tokens": 2 * CREDIT}
    async with open_engine(tiny, max_running=1) as engine:
        async with engine.generate("a", Sampling(**settings)) as stream:
            other = await complete(engine, "a", **settings)
            assert engine.statistics().preemptions == 1
            assert [token async for piece in stream for token in piece.token_ids] == other.token_ids
