"""What a checkpoint's generation_config.json says is applied as transformers would, or refused."""

import json
import random

import pytest
import tokenizers
import torch
import transformers

from tercet_engine import InvalidRequestError, LoadError, Regex, Sampling, open_engine
from tercet_engine.checkpoints.generation_config import _UNSUPPORTED, _Settings, model_defaults
from tercet_engine.inputs.sampling import rules_within
from tercet_engine.runtime.sampling_rows import biases_after
from tests.helpers import complete
from tests.support.tiny_model import write_tiny_model

RULES = {
    "suppress_tokens": [1, 99],
    "begin_suppress_tokens": [2],
    "bad_words_ids": [[3, 4], [5], [0], [6, 6, 7]],
    "sequence_bias": [[[4], 1.5], [[2, 4], -3.0], [[7, 0], 2.0]],
    "eos_token_id": 0,
}


def write_model(folder, **settings):
    model = write_tiny_model(folder)
    (model / "generation_config.json").write_text(json.dumps(settings))
    return model


@pytest.mark.parametrize("ngram", [0, 1, 2, 3])
def test_bans_and_biases_are_those_of_transformers(ngram):
    defaults = model_defaults(RULES | {"no_repeat_ngram_size": ngram})
    rules, pick = rules_within(defaults.token_rules, 8), random.Random(0)
    theirs = transformers.LogitsProcessorList(
        [
            transformers.SequenceBiasLogitsProcessor(RULES["sequence_bias"]),
            transformers.NoBadWordsLogitsProcessor(RULES["bad_words_ids"], 0),
            transformers.SuppressTokensLogitsProcessor(RULES["suppress_tokens"]),
            transformers.SuppressTokensAtBeginLogitsProcessor(RULES["begin_suppress_tokens"], 3),
            *([transformers.NoRepeatNGramLogitsProcessor(ngram)] if ngram else []),
        ]
    )
    for _ in range(150):
        history = pick.choices([0, 2, 3, 6, 6, 7], k=pick.randint(3, 12))
        biases = biases_after(history, rules, {}, is_first=len(history) == 3)
        ours = torch.tensor([biases.get(token, 0.0) for token in range(8)])
        expected = theirs(torch.tensor([history]), torch.zeros(1, 8))[0]
        assert ours.clamp(-1e9).tolist() == expected.clamp(-1e9).tolist(), history


@pytest.mark.parametrize(
    "options", [{"backend": "reference"}, {"speculate": "ngram", "overlap": True}, {"draft": True}]
)
async def test_a_suppressed_token_never_comes(tmp_path, tiny, options):
    a, b = map(tokenizers.Tokenizer.from_file(str(tiny / "tokenizer.json")).token_to_id, "ab")
    model = write_model(tmp_path, suppress_tokens=[a, 10**7], begin_suppress_tokens=[b])
    eager = {"logit_bias": {a: 1e9, b: 100}, "max_tokens": 8, "seed": 1}
    async with open_engine(model, **{"draft_model": tiny} if "draft" in options else options) as e:
        first, *rest = (await complete(e, [a] * 9, **eager)).token_ids
        assert (first in (a, b), rest) == (False, [b] * 7)
        assert (await complete(e, "x", **eager, constraint=Regex("[abc][ab]{3}"))).text == "cbbb"


async def test_a_models_limits_stops_and_penalties_are_a_requests_defaults(tmp_path):
    settings = {"min_new_tokens": 3, "max_new_tokens": 6, "presence_penalty": 2}
    async with open_engine(write_model(tmp_path, **settings, stop_strings="bbbb")) as engine:
        a, b = [(await engine.tokenize(text, add_special_tokens=False))[0] for text in "ab"]
        for sampling, length, end in [
            ({"logit_bias": {a: 100}}, 6, ("length", "default_max_tokens")),
            ({"logit_bias": {a: 100}, "max_tokens": 9}, 9, ("length", None)),
            ({"logit_bias": {2: 100, a: 50}}, 4, ("stop", None)),
            ({"logit_bias": {2: 100, a: 50}, "max_tokens": 2}, 2, ("length", None)),
            ({"logit_bias": {2: 100}, "min_tokens": 0}, 1, ("stop", None)),
            ({"logit_bias": {b: 100}, "min_tokens": 0, "stop": "z"}, 4, ("stop", "bbbb")),
        ]:
            reply = await complete(engine, "x", **sampling)
            assert (len(reply.token_ids), reply.end) == (length, end), sampling
    defaults = model_defaults(settings)
    assert defaults.fill(Sampling()).presence_penalty == 2
    assert defaults.fill(Sampling(presence_penalty=0)).presence_penalty == 0


def test_max_length_counts_the_prompt_and_never_refuses_one():
    assert [model_defaults({"max_length": 50}).max_tokens(n) for n in (10, 50)] == [40, None]
    assert model_defaults({"max_length": 50, "max_new_tokens": 7}).max_tokens(10) == 7


def test_transformers_own_defaults_and_bookkeeping_change_nothing():
    neutral = transformers.GenerationConfig._get_default_generation_params()
    others = {"transformers_version": "4.40.0", "pad_token_id": 0, "suppress_tokens": []}
    defaults = model_defaults(neutral | others | {"length_penalty": 2})
    assert (defaults.token_rules, defaults.max_tokens(1)) == (None, None)


def test_every_setting_of_transformers_has_been_considered():
    harmless = (
        *("_", "assistant_", "output_", "cache_", "num_assistant_", "transformers_version"),
        *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty"),  # for beams
        *("use_cache", "use_mtp", "max_cache_len", "prefill_chunk_size", "low_memory"),
        *("is_assistant", "prompt_lookup_", "max_matching_", "target_look", "speculation_type"),
        *("compile_config", "disable_compile", "continuous_batching", "return_dict_in_generate"),
        *("renormalize_logits", "remove_invalid_values", "pad_", "bos_", "decoder_start_"),
    )
    read = {*_UNSUPPORTED, *_Settings.model_fields, *Sampling.__slots__}
    names = transformers.GenerationConfig().to_dict().keys() - read - {"do_sample", "eos_token_id"}
    assert [name for name in names if not name.startswith(harmless)] == []


@pytest.mark.parametrize(
    "setting",
    [
        {"num_beams": 4},
        {"typical_p": 0.9},
        {"forced_eos_token_id": 0},
        {"exponential_decay_length_penalty": [5, 1.1]},
        {"suppress_tokens": "all"},
        {"bad_words_ids": [[]]},
        {"sequence_bias": [[[1], float("nan")]]},
        {"presence_penalty": 9},
    ],
)
def test_a_setting_that_cannot_be_applied_is_refused_by_name(setting):
    with pytest.raises(InvalidRequestError, match=f"^{next(iter(setting))} "):
        model_defaults(setting)


def test_a_greedy_model_may_name_a_sampler_that_it_never_uses():
    assert model_defaults({"do_sample": False, "typical_p": 0.9}).sampling.temperature == 0
    with pytest.raises(InvalidRequestError, match="beam search"):
        model_defaults({"do_sample": False, "num_beams": 4})


async def test_such_a_setting_fails_the_load(tmp_path):
    with pytest.raises(LoadError, match=r"generation_config\.json.*num_beams is 4"):
        async with open_engine(write_model(tmp_path, num_beams=4)):
            pass


async def test_a_prompt_never_ends_with_the_eos_that_its_tokenizer_adds(tmp_path, steps):
    model = write_tiny_model(tmp_path)
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    bare = tokenizer.encode("the fox").ids
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<|im_start|> $A <|im_end|>", special_tokens=[("<|im_start|>", 1), ("<|im_end|>", 2)]
    )
    tokenizer.save(str(model / "tokenizer.json"))
    async with open_engine(model) as engine:
        for adds, expected in (None, [1, *bare]), (True, [1, *bare]), (False, bare):
            await complete(engine, "the fox", max_tokens=1, add_special_tokens=adds)
            assert [*steps.plans[-1][0].request.prompt] == expected
            assert (
                await engine.tokenize("the fox", add_special_tokens=adds is not False) == expected
            )
