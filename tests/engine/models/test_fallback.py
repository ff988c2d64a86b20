"""Architectures that run on transformers' modules, with our paged attention."""

import itertools
import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from tercet_engine import LoadError, open_engine
from tercet_engine.models import fallback
from tercet_engine.models.families import registry
from tests.engine.models.families import GROUPED, write_random
from tests.engine.models.logits import TOKENS
from tests.helpers import complete, together

KINDS = {
    "gpt2": {},
    "gemma2": {**GROUPED, "sliding_window": 20, "attn_logit_softcapping": 0.2},
    "olmo2": {},
    "llama": {"hidden_act": "gelu"},
}


async def assert_matches(model, twin=None):
    """Three prompts at once, in small chunks, and then a reply from the prefix cache."""
    theirs = AutoModelForCausalLM.from_pretrained(
        twin or model, dtype=torch.float32, attn_implementation="eager"
    )
    async with open_engine(model, dtype="float32", step_tokens=50, max_running=4) as engine:
        assert engine.backend == "reference"
        ask = partial(complete, engine, logprobs=0, max_tokens=5, ignore_eos=True, seed=1)
        prompts = [TOKENS, TOKENS[::-1][:70], TOKENS[:3], TOKENS]
        replies = await together(*(partial(ask, prompt, echo=True) for prompt in prompts[:3]))
        replies.append(await ask(TOKENS))
        assert (replies[3].usage.cached_tokens, engine.statistics().blocks_held) == (144, 0)
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = prompt + reply.token_ids
        with torch.inference_mode():
            rows = theirs(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
        expected = rows[range(len(rows)), tokens[1:]].tolist()
        ours = [token.logprob for token in reply.logprobs[1:]]
        assert ours == pytest.approx(expected[-len(ours) :], abs=1e-3)


@pytest.mark.parametrize("kind", KINDS)
async def test_each_matches_transformers(tmp_path, kind):
    await assert_matches(write_random(tmp_path, kind, **KINDS[kind]))


async def test_the_real_gpt2_matches_transformers():
    """It is never skipped, so real weights run whatever else the Hub refuses."""
    await assert_matches("openai-community/gpt2")


async def test_a_model_whose_rows_meet_outside_attention_is_refused(tmp_path, monkeypatch):
    kinds = ["conv", "full_attention"]
    model = write_random(tmp_path, "lfm2_moe", layer_types=kinds, num_dense_layers=2, **GROUPED)
    monkeypatch.delitem(registry.FAMILIES, "lfm2_moe")
    with pytest.raises(LoadError, match=r"'conv'|recurrent"):
        async with open_engine(model):
            pass
    # Even if nothing in its config gave it away.
    monkeypatch.setattr(fallback, "windows_of", lambda config: ())
    with pytest.raises(LoadError, match="mix tokens"):
        async with open_engine(model):
            pass


async def test_what_needs_our_own_decoder_is_refused(tmp_path):
    model = write_random(tmp_path, "gpt2")
    for options, flag in [({"quantize": "int8"}, "--quantize"), ({"backend": "cpu"}, "--backend")]:
        with pytest.raises(LoadError, match=f"{flag}.* this gpt2 model"):
            async with open_engine(model, **options):
                pass


@pytest.mark.parametrize("kind", ["xlstm", "blt"])
def test_a_config_with_no_attention_heads_is_refused_by_name(kind):
    with pytest.raises(LoadError, match=f"'{kind}' is not supported: it has recurrent layers"):
        fallback.FallbackArchitecture({"model_type": kind})


async def test_yarns_attn_factor_reaches_transformers_modules(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
    twin = write_random(tmp_path / "a", "olmo2", rope_parameters=yarn | {"attention_factor": 0.5})
    stated = yarn | {"attn_factor": 0.5 / (1 + 0.1 * math.log(4))}
    await assert_matches(write_random(tmp_path / "b", "olmo2", rope_parameters=stated), twin)


@pytest.mark.parametrize(
    ("seconds", "window", "context", "tokens"),
    [
        (0.001, None, 65536, 256),
        (0.25, None, 2048, 48),  # a tenth of the timeout
        (0.25, None, 65536, 37),  # a third of it, with attention at the end of the context
        (0.25, 2048, 65536, 48),
        (60, None, 2048, 1),
    ],
)
def test_a_step_is_sized_to_stay_far_below_the_timeout(seconds, window, context, tokens):
    cost = fallback.StepCost(seconds, 3 * 10**9, query_width=2048, windows=[window] * 36)
    assert cost.step_tokens(256, timeout=120, context=context) == tokens


@pytest.mark.parametrize(("given", "rows"), [(None, 12), (100, 100)])
async def test_a_slow_model_says_so_and_takes_short_steps(
    tmp_path, monkeypatch, caplog, steps, given, rows
):
    clock = itertools.count(step=16)  # a second for each token
    monkeypatch.setattr(fallback, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    async with open_engine(write_random(tmp_path, "gpt2"), step_tokens=given) as engine:
        await complete(engine, TOKENS, max_tokens=1)
    assert max(chunk.rows for plan in steps.plans for chunk in plan) == rows
    assert "several times slower" in caplog.text
