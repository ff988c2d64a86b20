"""Every stored tensor is used, or is known to be harmless, or the load is refused."""

import pytest
import torch

from tercet_engine import LoadError
from tests.engine.models.families import rewrite, write_family
from tests.engine.models.logits import BACKENDS, TOKENS, ReferenceLogits, our_logits

EXACT = BACKENDS[0]


def adding(name, tensor):
    return lambda stored: stored | {name: tensor}


@pytest.mark.parametrize(
    "name",
    [
        "score.weight",
        "model.layers.0.mlp.vision_expert.weight",
        "model.layers.0.mlp.down_proj.weight_scale",
        "model.layers.1.self_attn.o_proj.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.2.input_layernorm.weight",
    ],
)
def test_a_tensor_that_nothing_reads_is_refused_by_name(tmp_path, name):
    model = rewrite(write_family(tmp_path, "mistral"), adding(name, torch.ones(64)))
    with pytest.raises(LoadError, match=name):
        our_logits(model, *EXACT, TOKENS)


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("mistral", "model.layers.0.self_attn.rotary_emb.inv_freq", 1),
        ("mistral", "model.layers.0.self_attn.o_proj.bias", 0),
        ("mistral", "v_head.summary.weight", 1),
        ("mistral", "model.aligner.linear1.weight", 1),
        ("mistral", "model.vision_projection.norm.weight", 1),
        ("qwen3_5_text", "mtp.layers.0.mlp.up_proj.weight", 1),
        ("qwen3_5_text", "model.visual.merger.norm.weight", 1),
        ("deepseek_v3", "model.layers.2.eh_proj.weight", 1),  # its multi-token prediction
        ("gemma4_text", "model.layers.3.self_attn.k_proj.weight", 1),  # a layer that shares KV
    ],
)
def test_a_harmless_tensor_changes_nothing(tmp_path, family, name, value):
    expected = our_logits(model := write_family(tmp_path, family), *EXACT, TOKENS)
    rewrite(model, adding(name, torch.full((64,), float(value))))
    assert our_logits(model, *EXACT, TOKENS).equal(expected)


def test_weights_in_fp8_are_refused_even_if_the_config_does_not_mention_them(tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    model = rewrite(
        write_family(tmp_path, "mistral"),
        lambda stored: stored | {name: stored[name].to(torch.float8_e4m3fn)},
    )
    with pytest.raises(LoadError, match=f"{name} is torch.float8"):
        our_logits(model, *EXACT, TOKENS)


def test_a_stored_head_is_used_though_the_config_says_it_is_tied(tmp_path):
    tied = our_logits(model := write_family(tmp_path, "qwen2"), *EXACT, TOKENS)
    rewrite(model, lambda stored: stored | {"lm_head.weight": stored["model.embed_tokens.weight"]})
    assert our_logits(model, *EXACT, TOKENS).equal(tied)
    rewrite(model, lambda stored: stored | {"lm_head.weight": stored["lm_head.weight"].flip(0)})
    expected = ReferenceLogits(model, TOKENS)
    assert expected.error(our_logits(model, *EXACT, TOKENS)) < 1e-4 < 1 < expected.error(tied)


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text"])
def test_a_tied_model_may_be_saved_without_its_head(tmp_path, family):
    expected = our_logits(model := write_family(tmp_path, family), *EXACT, TOKENS)
    rewrite(model, lambda stored: {n.removeprefix("model."): t for n, t in stored.items()})
    assert our_logits(model, *EXACT, TOKENS).equal(expected)
