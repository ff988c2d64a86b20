"""No reply changes when the LM head is screened, whatever its sampling settings."""

import pytest

from tercet_engine import OneOf, Sampling, open_engine
from tercet_engine.runtime import runner
from tercet_engine.runtime.sampling_rows import top_logits
from tests.engine.models.families import write_adapter
from tests.helpers import complete
from tests.support.tiny_model import write_tiny_model

SCREENED = [{"temperature": 0}, {"top_k": 5, "top_p": 0.9}, {"top_k": 9, "temperature": 3}]
WHOLE = [
    {"top_p": 0.99, "temperature": 2},
    {"temperature": 0, "logprobs": 3},
    {"temperature": 0, "repetition_penalty": 5},
    {"temperature": 0, "presence_penalty": -2},
    {"temperature": 0, "frequency_penalty": 2},
    {"temperature": 0, "logit_bias": dict.fromkeys(range(40, 200), 4.0)},
    {"temperature": 0, "min_tokens": 20},
    {"temperature": 0, "constraint": OneOf(["the fox", "a dog", "seven wizards"])},
]


async def check_replies(model, monkeypatch, styles, **options):
    """Returns the `top_logits` that each style asked for."""
    asked = []

    async def reply(style, screens):
        def choose(plan):
            asked.append(top_logits(plan))
            return asked[-1] * screens

        monkeypatch.setattr(runner, "top_logits", choose)
        found = await complete(engine, "the quick brown fox", max_tokens=24, seed=1, **style)
        return found.token_ids, found.logprobs

    tops = []
    async with open_engine(model, backend="cpu", **options) as engine:
        for style in styles:
            assert await reply(style, True) == await reply(style, False), style
            tops.append(asked[-1])
    return tops


@pytest.mark.parametrize("speculate", ["off", "ngram"])
async def test_a_reply_is_the_whole_heads(tmp_path, monkeypatch, speculate):
    model = write_tiny_model(tmp_path, vocab_size=4096)
    for _ in "cold", "warm":
        tops = await check_replies(model, monkeypatch, SCREENED + WHOLE, speculate=speculate)
        assert tops == [1, 5, 9] + [0] * len(WHOLE)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["base", "adapted"])
async def test_a_head_with_an_adapter_shares_the_disk_cache_with_its_base(tmp_path, first):
    model = write_tiny_model(tmp_path / "model", vocab_size=4096)
    lora = {"head": write_adapter(tmp_path / "adapter", model, 0, target_modules=["lm_head"])}

    async def reply(kind, **options):
        given = {"lora": lora} if kind == "adapted" else {}
        async with open_engine(model, backend="cpu", **given, **options) as engine:
            sampling = Sampling(temperature=0, max_tokens=9, ignore_eos=True)
            async with engine.generate("a fox", sampling, adapter="head" if given else None) as its:
                return [token async for piece in its for token in piece.token_ids]

    second = "base" if first == "adapted" else "adapted"
    assert await reply(first) != await reply(second) == await reply(second, cache_bytes=0)


async def test_so_is_a_real_models_reply(smol, monkeypatch):
    assert await check_replies(smol, monkeypatch, SCREENED) == [1, 5, 9]
