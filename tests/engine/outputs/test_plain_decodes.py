"""A reader that lags gets many plain decodes' tokens at once, which must change nothing."""

import random
from collections import Counter

import pytest

from tercet_engine import Chat, Piece, Sampling, Tools, open_engine
from tercet_engine.outputs.processor import OutputProcessor
from tercet_engine.types.plan import ChunkResult, Output, Token
from tests.chat_formats import CLOCK, TEMPLATES, UNLISTED, WEATHER, hermes, write_marked_model
from tests.helpers import complete, until

CHAT = Chat([{"role": "user", "content": "Hi"}], tools=Tools([WEATHER, CLOCK], parallel=False))
FRAGMENTS = [
    *["Some plain words", " and more of them."] * 4,
    *(" ", "\n", "\n\n", "漢字é👩", "a < b", "```\n", "<|python_tag|>", "<tool", "STOP"),
    *(
        "<think>",
        "</think>",
        hermes("clock"),
        hermes("weather", city="Llanfairpwllgwyngyll, Wales"),
    ),
    *("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
]


@pytest.fixture
def at_once(monkeypatch):
    """How many lists of tokens were taken at once, and how many were not."""
    counts, add_prose = Counter(), OutputProcessor._add_prose

    def counted(processor, token_ids):
        counts[taken := add_prose(processor, token_ids)] += 1
        return taken

    monkeypatch.setattr(OutputProcessor, "_add_prose", counted)
    return counts


async def assert_same(engine, prompt, sampling, token_ids, pick):
    """After each list of tokens, as a client may stop there and resume."""
    async with engine.generate_batch([prompt] * 2, sampling) as stream:
        lagging, prompt_reader = stream._processors
    ours, expected = [], []
    while token_ids and not (ours and ours[-1].finish_reason):
        count = pick.randrange(1, 30)
        some, token_ids = token_ids[:count], token_ids[count:]
        ours.append(lagging.add([Output(0, some, None)]))
        expected.append(prompt_reader.add([Output(0, ChunkResult([*map(Token, some)]), None)]))
        for field in "text", "token_ids", "parts", "deltas", "finish_reason", "stop_reason":
            assert getattr(ours[-1], field) == getattr(expected[-1], field)
        for counter in "completion_tokens", "reasoning_tokens":
            assert getattr(lagging, counter) == getattr(prompt_reader, counter)
    return Piece.joined(ours)


@pytest.mark.parametrize(
    "template", [TEMPLATES["hermes"], UNLISTED["channels"]], ids=["hermes", "harmony"]
)
async def test_pieces_are_the_same_as_from_single_tokens(tmp_path, template, at_once):
    pick = random.Random(0)
    async with open_engine(write_marked_model(tmp_path, template)) as engine:
        for _ in range(150):
            opening = pick.choice(["", "<think>", "<|channel|>analysis<|message|>"])
            text = opening + "".join(pick.choices(FRAGMENTS, k=12))
            sampling = Sampling(stop=pick.choice([(), (), "STOP", "\n\n"]))
            token_ids = await engine.tokenize(text)
            await assert_same(engine, pick.choice(["x", CHAT, CHAT]), sampling, token_ids, pick)
    assert min(at_once[True], at_once[False]) > 100


async def test_a_loop_is_cut_at_the_same_token(marked, at_once):
    async with open_engine(marked) as engine:
        for seed in range(8):
            token_ids = await engine.tokenize("Well" * seed + " and on" * 300)
            reply = await assert_same(engine, CHAT, Sampling(), token_ids, random.Random(seed))
            assert reply.stop_reason == "repetition"
    assert at_once[True] > 100


@pytest.mark.parametrize("speculate", ["off", "ngram"])
async def test_a_reader_that_starts_late_gets_the_same_reply(tiny, loop, speculate, at_once):
    letters = dict.fromkeys(range(70, 74), 50.0)  # so few that steps with drafts come between
    settings = {"seed": 1, "max_tokens": 200, "logit_bias": letters}
    async with open_engine(tiny, speculate=speculate) as engine:
        async with engine.generate("x", Sampling(**settings)) as stream:
            await until(lambda: engine.statistics().generated_tokens == 200)
            [late] = [piece async for piece in stream]
        assert at_once[True]
        assert bool(engine.statistics().accepted_tokens) == (speculate == "ngram")
        expected = await complete(engine, "x", logprobs=0, **settings)  # it has no plain decodes
    assert (late.token_ids, late.text) == (expected.token_ids, expected.text)
