"""Each family on our own decoder, against transformers."""

import shutil
from functools import partial

import pytest
import tokenizers
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tercet_engine import Chat, LoadError, open_engine
from tests.engine.models.families import (
    BEYOND_LLAMA,
    FAMILIES,
    GROUPED,
    filled,
    rewrite,
    write_family,
    write_muse_glimmer,
    write_random,
)
from tests.engine.models.logits import BACKENDS, TOKENS, ReferenceLogits, our_logits
from tests.helpers import complete, together


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_matches_transformers(tmp_path, name):
    expected = ReferenceLogits(model := write_family(tmp_path, name), TOKENS)
    for backend, dtype in BACKENDS:
        error = expected.error(our_logits(model, backend, dtype, TOKENS))
        assert error < expected.allowed[dtype], (backend, dtype)


_YARN = FAMILIES["deepseek_v3"]["rope_parameters"]
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_GEMMA_KINDS = "sliding_attention", "full_attention"
# For each family's special parts: a change to its config or its tensors that takes one away.
WITHOUT = {
    "mistral": {"window": {"sliding_window": 21}},
    "qwen3_moe": {"second expert": {"num_experts_per_tok": 1}},
    "smollm3": {"layer with no RoPE": {"no_rope_layers": [1, 1]}},
    "granite": {name: {name: 1.0} for name in FAMILIES["granite"]},
    "ministral3": {
        "query scale": {
            "rope_parameters": FAMILIES["ministral3"]["rope_parameters"]
            | {"llama_4_scaling_beta": 0.0}
        }
    },
    "mixtral": {"second expert": {"num_experts_per_tok": 1}, "window": {"sliding_window": None}},
    "qwen3_5_text": {
        "decay": {"tensors": filled("A_log", -20)},
        "write strength": {"tensors": filled("in_proj_b", 0)},
        "norm offset": {"tensors": filled(r"[qk]_norm", 0)},
        "partial RoPE": {"rope_parameters": _ROPE | {"partial_rotary_factor": 1.0}},
    },
    "qwen3_5_moe_text": {
        "shared expert": {"tensors": filled(r"shared_expert\.down_proj", 0)},
        "shared expert's gate": {"tensors": filled("shared_expert_gate", 0)},
    },
    "qwen3_next": {"write strength": {"tensors": filled("in_proj_ba", 0)}},
    "qwen4_text": {
        "sparse attention": {"indexer_budget": 512},
        "sigmoid gate": {"output_gate_type": "silu"},
    },
    "qwen4_moe_text": {"end of an n-gram": {"eos_token_id": 2}},
    "gemma3_text": {
        "window": {"sliding_window": 21},
        "soft cap": {"final_logit_softcapping": None},
        "query scale": {"query_pre_attn_scalar": 16},
        "second RoPE": {"rope_parameters": dict.fromkeys(_GEMMA_KINDS, _ROPE)},
    },
    "gemma4_text": {
        "per-layer embeddings": {"tensors": filled("embed_tokens_per_layer", 0)},
        "layer scalars": {"tensors": filled("layer_scalar", 1)},
    },
    "gemma4_text with experts": {
        "second expert": {"top_k_experts": 1},
        "expert scales": {"tensors": filled("per_expert_scale", 1)},
    },
    "gpt_oss": {
        "sinks": {"tensors": filled("sinks", -30)},
        "clamp": {"swiglu_limit": 99.0},
        "expert biases": {"tensors": filled("proj_bias", 0)},
    },
    "lfm2": {"convolution's bias": {"tensors": filled(r"conv\.conv\.bias", 0)}},
    "lfm2_moe": {
        "routing bias": {"tensors": filled("expert_bias", 0)},
        "routed scale": {"routed_scaling_factor": 1.0},
    },
    "lfm3": {
        "window": {"sliding_window": 21},
        "gates": {"tensors": filled(r"self_attn\.g(ate)?_proj", 0)},
        "second RoPE": {"rope_parameters": dict.fromkeys(_GEMMA_KINDS, _ROPE)},
    },
    "minicpm5_moe": {"groups": {"n_group": 1, "topk_group": 1}},
    "mistral4": {
        "routed scale": {"routed_scaling_factor": 1.0},
        "query scale": {
            "rope_parameters": FAMILIES["mistral4"]["rope_parameters"]
            | {"llama_4_scaling_beta": 0.0, "partial_rotary_factor": 0.4}
        },
    },
    "nemotron_h": {
        "decay": {"tensors": filled("A_log", -20)},
        "step's bias": {"tensors": filled("dt_bias", 0)},
        "skip": {"tensors": filled(r"mixer\.D", 0)},
        "shared expert": {"tensors": filled(r"shared_experts\.down_proj", 0)},
        "routed scale": {"routed_scaling_factor": 1.0},
    },
    "glm4_moe": {
        "groups": {"n_group": 1, "topk_group": 1},
        "routing bias": {"tensors": filled("e_score_correction_bias", 0)},
        "routed scale": {"routed_scaling_factor": 1.0},
    },
    "glm4_moe_lite": {"RoPE in halves": {"rope_interleave": True}},
    "deepseek_v3": {
        "YaRN's scale": {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
        "latent's norm": {"tensors": filled("kv_a_layernorm", 1)},
    },
}


@pytest.mark.parametrize("name", WITHOUT)
def test_the_comparison_fails_without_any_of_a_familys_special_parts(tmp_path, name):
    expected = ReferenceLogits(model := write_family(tmp_path / "whole", name), TOKENS)
    for part, change in WITHOUT[name].items():
        broken = rewrite(shutil.copytree(model, tmp_path / part), **change)
        for backend, dtype in BACKENDS[0], BACKENDS[2]:
            error = expected.error(our_logits(broken, backend, dtype, TOKENS))
            assert error > expected.allowed[dtype], (part, backend)


@pytest.mark.parametrize("name", BEYOND_LLAMA)
def test_each_family_may_be_quantized(tmp_path, name):
    model = write_family(tmp_path, name)

    def distance(logits, expected):
        """Of the median row, as rounding changes some rows' choice of experts."""
        return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median()

    exact, int8, int4 = (our_logits(model, *BACKENDS[0], TOKENS, bits=b) for b in (None, 8, 4))
    assert 0 < distance(int8, exact) < 0.1 < distance(int4, exact)
    for bits, expected in (8, int8), (4, int4):
        assert distance(our_logits(model, *BACKENDS[2], TOKENS, bits=bits), expected) < 0.12


def test_muse_glimmer_matches_transformers(tmp_path):
    model = write_muse_glimmer(tmp_path / "whole")
    expected = ReferenceLogits(model, TOKENS, auto_class=AutoModelForImageTextToText)
    for backend, dtype in BACKENDS:
        error = expected.error(our_logits(model, backend, dtype, TOKENS))
        assert error < expected.allowed[dtype], (backend, dtype)
    stated = AutoConfig.from_pretrained(model).text_config.to_dict()
    without = {"post_norm_eps": 1e-5, "layer_rope_theta": [stated["layer_rope_theta"][0]] * 2}
    for key, value in (without | {"sliding_window": 21, "qk_scale_factor": 1.0}).items():
        broken = rewrite(shutil.copytree(model, tmp_path / key), text_config=stated | {key: value})
        assert expected.error(our_logits(broken, *BACKENDS[0], TOKENS)) > 0.01, key


def test_lfm3s_published_partial_rope_is_the_proportional_one(tmp_path):
    expected = ReferenceLogits(model := write_family(tmp_path, "lfm3"), TOKENS)
    ropes = AutoConfig.from_pretrained(model).rope_parameters
    half = {"rope_theta": 1e6, "partial_rotary_factor": 0.5}
    assert ropes["full_attention"] == half | {"rope_type": "proportional"}
    rewrite(model, rope_parameters=ropes | {"full_attention": half | {"rope_type": "default"}})
    assert expected.error(our_logits(model, *BACKENDS[0], TOKENS)) < expected.allowed["float32"]
    rewrite(model, rope_parameters=ropes | {"full_attention": _YARN | half})
    with pytest.raises(LoadError, match="partial_rotary_factor"):
        our_logits(model, *BACKENDS[0], TOKENS)


def test_nemotrons_time_step_limit_is_refused_only_if_it_limits(tmp_path):
    expected = our_logits(model := write_family(tmp_path, "nemotron_h"), *BACKENDS[0], TOKENS)
    rewrite(model, time_step_limit=[0.0, 1e30])
    assert our_logits(model, *BACKENDS[0], TOKENS).equal(expected)
    for limit in [0.001, 1e30], [0.0, 100.0]:
        with pytest.raises(LoadError, match="time_step_limit"):
            our_logits(rewrite(model, time_step_limit=limit), *BACKENDS[0], TOKENS)


def as_internlm2(llama):
    """InternLM2 fuses QKV by KV head: two query heads, the key head, then the value head."""
    names = {
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "self_attn.o_proj": "attention.wo",
    }
    names |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"}
    names |= {
        f"mlp.{p}_proj": f"feed_forward.w{n}" for n, p in enumerate(["gate", "down", "up"], 1)
    }
    tensors = {}
    for name, tensor in llama.items():
        if "q_proj" in name:
            parts = [llama[name.replace("q_proj", f"{p}_proj")].chunk(2) for p in "qkv"]
            fused = torch.cat([part[key_head] for key_head in range(2) for part in parts])
            tensors[name.replace("self_attn.q_proj", "attention.wqkv")] = fused
        for old in filter(name.__contains__, [*names, "model.norm"]):
            tensors[name.replace(old, names.get(old, old))] = tensor
    return tensors


async def test_internlm2_matches_the_llama_of_the_same_weights(tmp_path):
    llama = write_random(tmp_path / "llama", "llama", attention_bias=True, **GROUPED)
    code = {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}
    model = rewrite(
        shutil.copytree(llama, tmp_path / "internlm2"),
        as_internlm2,
        model_type="internlm2",
        bias=True,
        attention_bias=False,
        auto_map=code,
        rope_parameters={"type": "dynamic", "factor": 2.0, "rope_theta": 10000.0},
    )
    (model / "code.py").write_text("raise SystemExit('it was run')")
    expected = ReferenceLogits(llama, TOKENS)
    for backend, dtype in BACKENDS:
        error = expected.error(our_logits(model, backend, dtype, TOKENS))
        assert error < expected.allowed[dtype], (backend, dtype)
    settings = (model / "tokenizer_config.json").read_text()
    own_class = '"tokenizer_class": "MineFast", "auto_map": {"AutoTokenizer": ["code.A", "code.B"]}'
    for text in (
        settings,
        settings.replace('"tokenizer_class": "PreTrainedTokenizerFast"', own_class),
    ):
        (model / "tokenizer_config.json").write_text(text)
        async with open_engine(model) as engine:
            chat = Chat([{"role": "user", "content": "the fox"}])
            assert (
                await complete(engine, chat, max_tokens=3, ignore_eos=True)
            ).usage.completion_tokens == 3


async def test_experts_and_windows_do_not_make_a_reply_depend_on_its_batch(tmp_path, loop):
    model = write_family(tmp_path, "qwen3_moe unnormalized")
    prompts, options = (
        [TOKENS * 2, TOKENS * 2 + [5], TOKENS[:9]],
        {"max_tokens": 20, "logprobs": 0, "seed": 1},
    )
    for quantize in None, "int4":
        async with open_engine(model, quantize=quantize, step_tokens=7, max_running=1) as engine:
            alone = [(await complete(engine, prompt, **options)).logprobs for prompt in prompts]
        async with open_engine(model, quantize=quantize) as engine:
            replies = await together(*(partial(complete, engine, p, **options) for p in prompts))
        assert [reply.logprobs for reply in replies] == alone


async def test_the_servers_context_chooses_longropes_factors(tmp_path):
    """transformers takes the long ones for the whole of a sequence that is past the switch."""
    model = write_family(tmp_path / "model", "phi3 with LongRoPE")
    options = {"dtype": "float32", "kv_disk_bytes": 2**24, "cache_dir": tmp_path}
    theirs = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for max_context, prompt in (160, TOKENS), (None, TOKENS * 2):
        async with open_engine(model, max_context=max_context, **options) as engine:
            assert engine.max_context == (max_context or 512)
            reply = await complete(engine, prompt, max_tokens=1, logprobs=0, temperature=0)
        assert reply.usage.cached_tokens == 0  # the keys on disk have the other factors
        expected = theirs(torch.tensor([prompt])).logits[0, -1].log_softmax(0).max().item()
        assert reply.logprobs[0].logprob == pytest.approx(expected, rel=1e-4)


async def test_yarn_lengthens_a_context_that_the_config_leaves_short(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    model = rewrite(write_family(tmp_path, "qwen2"), rope_parameters=yarn | {"rope_theta": 1e4})
    async with open_engine(model) as engine:
        assert engine.max_context == 2048


async def test_a_config_that_names_code_leaves_a_known_familys_tokenizer_alone(tmp_path):
    model = rewrite(write_family(tmp_path, "phi3"), auto_map={"AutoConfig": "code.Config"})
    stored = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    letters = tokenizers.pre_tokenizers.Split(tokenizers.Regex("."), "isolated")
    stored.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([letters, stored.pre_tokenizer])
    stored.save(str(model / "tokenizer.json"))
    (model / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    async with open_engine(model) as engine:
        assert await engine.tokenize("the fox") == stored.encode("the fox").ids
