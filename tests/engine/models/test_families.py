"""Each family on our own decoder, against transformers."""

import shutil
from functools import partial

import pytest
import tokenizers
import torch

from tercet_engine import Chat, open_engine
from tests.engine.models.families import FAMILIES, GROUPED, rewrite, write_family, write_random
from tests.engine.models.logits import BACKENDS, TOKENS, ReferenceLogits, our_logits
from tests.helpers import complete, together


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_matches_transformers(tmp_path, name):
    expected = ReferenceLogits(model := write_family(tmp_path, name), TOKENS)
    for backend, dtype in BACKENDS:
        error = expected.error(our_logits(model, backend, dtype, TOKENS))
        assert error < expected.allowed[dtype], (backend, dtype)


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("mistral", {"sliding_window": 21}),
        ("qwen3_moe", {"num_experts_per_tok": 1}),
    ],
)
def test_the_comparison_catches_a_wrong_window_norm_or_weighting(tmp_path, name, mistake):
    expected = ReferenceLogits(write_family(tmp_path, name), TOKENS)
    rewrite(tmp_path, **mistake)
    for backend, dtype in BACKENDS:
        error = expected.error(our_logits(tmp_path, backend, dtype, TOKENS))
        assert error > expected.allowed[dtype], (backend, dtype)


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


async def test_the_context_ends_where_longrope_would_change(tmp_path):
    async with open_engine(write_family(tmp_path, "phi3 with LongRoPE")) as engine:
        assert engine.max_context == 160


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
