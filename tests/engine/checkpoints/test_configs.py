"""A config is computed as it is meant, or refused by name."""

import json
import math

import pytest

from tercet_engine import LoadError
from tercet_engine.assembly import read_model
from tercet_engine.checkpoints.configs import check_settings, read_config, usable_positions
from tercet_engine.checkpoints.text_files import read_json
from tercet_engine.types.options import EngineOptions
from tests.support.tiny_model import write_tiny_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
DUAL_CHUNK = {"chunk_size": 4096, "local_size": 512, "original_max_position_embeddings": 8192}
OURS_AND_FALLBACK = pytest.mark.parametrize("kind", ["qwen3", "olmo2"])


def read(folder, **settings):
    """With no weights in the folder, so a refusal is one that comes before their download."""
    (write_tiny_model(folder, **settings) / "model.safetensors").unlink()
    return read_model(str(folder), EngineOptions(), lambda: None).spec


@OURS_AND_FALLBACK
@pytest.mark.parametrize(
    "name",
    [
        "Qwen3ForSequenceClassification",
        "Qwen3ForTokenClassification",
        "Qwen2ForRewardModel",
        "Qwen3Model",
        "LlamaForCausalLMEagle3",
        "Eagle3LlamaForCausalLM",
    ],
)
def test_a_model_that_does_not_generate_is_refused_by_name(tmp_path, kind, name):
    with pytest.raises(LoadError, match=name):
        read(tmp_path, model_type=kind, architectures=[name], tie_word_embeddings=False)


def test_a_base_model_generates_if_its_head_is_its_embeddings(tmp_path):
    assert read(tmp_path, architectures=["LlamaModel"], tie_word_embeddings=True).context


def test_what_transformers_would_not_apply_is_refused(tmp_path):
    with pytest.raises(LoadError, match="sets partial_rotary_factor"):
        read(tmp_path, partial_rotary_factor=0.5)
    with pytest.raises(LoadError, match="sets attn_logit_softcapping"):
        read(tmp_path, model_type="gemma3_text", attn_logit_softcapping=50.0)
    kinds = ["full_attention", "sliding_attention"]
    with pytest.raises(LoadError, match="layer_types"):
        read(tmp_path, model_type="mixtral", sliding_window=8, layer_types=kinds)


@pytest.mark.parametrize("names", [None, [], ["LLaMAForCausalLM"], ["FSDPLlamaForCausalLM"]])
def test_a_generator_may_have_an_unusual_architecture_or_none(tmp_path, names):
    assert read(tmp_path, architectures=names).context


@OURS_AND_FALLBACK
def test_quantization_with_no_known_method_is_refused(tmp_path, kind):
    mixed = {"quant_algo": "MIXED_PRECISION"}
    with_awq = mixed | {"quantized_layers": {n: {"quant_algo": n} for n in ("FP8", "INT4_AWQ")}}
    for stated in {"quant_method": "modelopt"}, {"quant_algo": "W4A8_AWQ"}, mixed, with_awq:
        with pytest.raises(LoadError, match="ModelOpt"):
            read(tmp_path, model_type=kind, quantization_config=stated)
    with pytest.raises(LoadError, match="compression_config"):
        read(tmp_path, model_type=kind, compression_config={"config_groups": {"group_0": {}}})
    beside = tmp_path / "hf_quant_config.json"
    beside.write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with pytest.raises(LoadError, match=r"hf_quant_config.json .* ModelOpt \(W4A8_AWQ\)"):
        read(tmp_path, model_type=kind)
    beside.write_text('{"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}}')
    assert read(tmp_path, model_type=kind).context


@OURS_AND_FALLBACK
def test_an_ignored_key_is_refused_before_the_weights(tmp_path, kind):
    with pytest.raises(LoadError, match="is_causal"):
        read(tmp_path, model_type=kind, is_causal=False)


@pytest.mark.parametrize(
    ("kind", "key", "computed", "other"),
    [
        ("gemma3_text", "use_bidirectional_attention", False, True),
        ("qwen3", "attention_chunk_size", None, 64),
        ("llama", "rope_interleaved", False, True),
        ("llama", "logit_scale", 1.0, 0.5),
        ("llama", "layer_types", ["full_attention"] * 2, ["full_attention", "sliding_attention"]),
        ("deepseek_v3", "scoring_func", "sigmoid", "softmax"),
        ("glm4_moe_lite", "topk_method", "noaux_tc", "greedy"),
        ("qwen3_5_text", "attn_output_gate", True, False),
    ],
)
def test_only_the_values_that_we_compute_are_accepted(kind, key, computed, other):
    settings = {"model_type": kind, "num_hidden_layers": 2}
    check_settings(read_config(settings | {key: computed}))
    with pytest.raises(LoadError, match=f"sets {key} "):
        check_settings(read_config(settings | {key: other}))


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "cohere", "logit_scale": 0.125},
        {"model_type": "gemma4_text", "use_bidirectional_attention": "vision"},
        {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        {"model_type": "ministral3"},
        {"model_type": "gpt_oss"},
        {"model_type": "llama", "rope_scaling": {"rope_type": "default", "factor": 4.0}},
        {"model_type": "llama", "rope_scaling": YARN | {"finetuned": True, "type": "yarn"}},
        {"model_type": "llama", "rope_scaling": YARN | {"extrapolation_factor": 1}},
        {"model_type": "qwen3_5_text", "rope_parameters": {"mrope_section": [11, 11, 10]}},
    ],
)
def test_keys_that_are_read_or_harmless_are_accepted(settings):
    check_settings(read_config(settings))


@pytest.mark.parametrize(
    ("kind", "rope", "key"),
    [
        ("llama", YARN | {"extrapolation_factor": 0.5}, "extrapolation_factor"),
        ("llama", YARN | {"llama_4_scaling_beta": 0.1}, "llama_4_scaling_beta"),
        ("llama", {"rope_type": "dynamic", "factor": 1.0, "alpha": 1000.0}, "alpha"),
        ("llama", {"rope_type": "linear", "factor": 2.0, "attn_factor": 0.9}, "attn_factor"),
        ("llama", {"factor": 2.0}, "factor"),
        ("gemma3_text", {"full_attention": YARN | {"mixed_b": 0.5}}, "mixed_b"),
    ],
)
def test_a_rope_parameter_that_nothing_reads_is_refused(kind, rope, key):
    with pytest.raises(LoadError, match=f"RoPE parameter {key} "):
        check_settings(read_config({"model_type": kind, "rope_parameters": rope}))


@pytest.mark.parametrize(
    ("stated", "magnitude"),
    [
        ({"attn_factor": 0.8782488562869419}, 1),  # DeepSeek-R1-0528-Qwen3-8B
        ({"attn_factor": 2, "mscale": 1.0, "mscale_all_dim": 1.0}, 2),
        ({"apply_yarn_scaling": False}, 1),
    ],
)
def test_attn_factor_multiplies_yarns_magnitude(stated, magnitude):
    config = read_config({"model_type": "qwen3", "rope_scaling": YARN | stated})
    config = read_config(config.to_dict())  # as a vision model's text config is read twice
    check_settings(config)
    assert config.rope_parameters["attention_factor"] == pytest.approx(magnitude)
    with pytest.raises(LoadError, match="disagrees"):
        read_config(
            {"model_type": "qwen3", "rope_scaling": YARN | stated | {"attention_factor": 3.0}}
        )


def test_yarn_for_one_layer_type_lengthens_the_context():
    rope = {"full_attention": YARN, "sliding_attention": {"rope_type": "default"}}
    settings = {"model_type": "gemma3_text", "max_position_embeddings": 99, "rope_parameters": rope}
    assert usable_positions(read_config(settings)) == 4 * 32768


@pytest.mark.parametrize(
    ("change", "context"),
    [({}, 4096), ({"local_size": 3072}, 2048), ({"original_max_position_embeddings": 999}, 999)],
)
def test_the_context_ends_where_dual_chunk_attention_begins(tmp_path, caplog, change, context):
    assert read(tmp_path, dual_chunk_attention_config=DUAL_CHUNK | change).context == context
    assert "dual_chunk_attention_config" in caplog.text


@pytest.mark.parametrize("stated", [True, {"chunk": 1}, DUAL_CHUNK | {"local_size": 4096}])
def test_dual_chunk_attention_that_makes_no_sense_is_refused(tmp_path, stated):
    with pytest.raises(LoadError, match="dual_chunk_attention_config"):
        read(tmp_path, dual_chunk_attention_config=stated)


def test_infinity_is_read_as_transformers_writes_it(tmp_path):
    infinity = {"__float__": "Infinity"}
    assert read(tmp_path, model_type="gemma2", final_logit_softcapping=infinity).context
    (path := tmp_path / "nested.json").write_text(json.dumps({"a": {"limit": [0, infinity]}}))
    assert read_json(path) == {"a": {"limit": [0, math.inf]}}
