"""Tiny random checkpoints of the Qwen and Gemma vision families, and transformers' outputs.

Their processors' configs and their tensors' names have the form of the published ones.
"""

import json
import re

import torch
import transformers

from tercet_engine import IMAGE, Chat
from tercet_engine.checkpoints import transformers_internals
from tests.engine.models.families import rewrite
from tests.vision import saved, write_tokenizer

_TEXT = {
    "vocab_size": 352,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
_QWEN3_VL = {"rope_parameters": _ROPE | {"mrope_section": [6, 5, 5]}}
_QWEN3_5 = {
    "rope_parameters": _ROPE | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5},
    "layer_types": ["full_attention", "linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_QWEN4 = _QWEN3_5 | {
    "hc_count": 3,
    "hc_lowrank": 20,
    "indexer_n_heads": 16,
    "indexer_head_dim": 16,
    "indexer_budget": 48,
}
_NGRAMS = {
    "ple_layer_ids": [2],
    "ple_embed_dim": 32,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 4,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 32}
_GEMMA = {
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 24,
}
_GEMMA4 = _GEMMA | {"global_head_dim": 64, "vocab_size_per_layer_input": 352}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
_QWEN_TOWER = _TOWER | {
    "depth": 3,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 25,
}
_DEEPSTACK = _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}
_GEMMA_TOWER = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
_GEMMA4_TOWER = _GEMMA_TOWER | {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "position_embedding_size": 256,
}
# Each family's decoder and tower.
FAMILIES = {
    "qwen3_vl": (_QWEN3_VL, _DEEPSTACK),
    "qwen3_vl_moe": (_QWEN3_VL | _EXPERTS, _DEEPSTACK),
    "qwen3_5": (_QWEN3_5, _QWEN_TOWER),
    "qwen3_5_moe": (_QWEN3_5 | _SHARED_EXPERT, _QWEN_TOWER),
    "qwen4": (_QWEN4, _QWEN_TOWER),
    "qwen4_moe": (_QWEN4 | _SHARED_EXPERT | _NGRAMS, _QWEN_TOWER),
    "gemma3": (
        _GEMMA | {"query_pre_attn_scalar": 32},
        _GEMMA_TOWER | {"image_size": 32, "vision_use_head": False},
    ),
    "gemma4": (
        _GEMMA4 | {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0},
        _GEMMA4_TOWER | {"standardize": True},
    ),
    "gemma4 with per-layer inputs": (
        _GEMMA4 | {"hidden_size_per_layer_input": 16},
        _GEMMA4_TOWER | {"use_clipped_linears": True},
    ),
}

_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_PROCESSORS = {
    "Qwen2VL": {
        "size": {"shortest_edge": 256, "longest_edge": 16777216},
        "patch_size": 4,
        "temporal_patch_size": 2,
        "merge_size": 2,
        **_HALVES,
    },
    "Gemma3": {"size": {"height": 32, "width": 32}, "do_pan_and_scan": None, **_HALVES},
    "Gemma4": {"patch_size": 4, "max_soft_tokens": 70, "pooling_kernel_size": 3},
}
# The placeholder, the tokens before and after an image, and what a template writes for one.
_TOKENS = {
    "Qwen2VL": ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "{1}{0}{2}"),
    "Gemma3": ("<image_soft_token>", "<start_of_image>", "<end_of_image>", "{1}"),
    "Gemma4": ("<|image|>", "<|image>", "<image|>", "{0}"),
}


def _processor_name(kind):
    return "Qwen2VL" if kind.startswith("qwen") else kind.title()


def write_family(folder, family, tower_settings=None, **processor_settings):
    kind, (text, tower) = family.split()[0], FAMILIES[family]
    name = _processor_name(kind)
    *tags, marker = _TOKENS[name]
    token = write_tokenizer(folder, tags, marker.format(*tags))
    # The only template is then the processor's, which takes no content but a list of parts.
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    settings = _PROCESSORS[name] | processor_settings
    if kind == "gemma4":
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    else:
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    outer = {"image_token_id": token}
    if kind == "gemma3":
        outer = {"image_token_index": token, "mm_tokens_per_image": 16}
    config = transformers.AutoConfig.for_model(
        kind, text_config=_TEXT | text, vision_config=tower | (tower_settings or {}), **outer
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for tensor_name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            _randomize(tensor_name, tensor)
    model.to(torch.bfloat16).save_pretrained(folder)
    return rewrite(folder, _with_siglip_names) if kind == "gemma3" else folder


def _randomize(name, tensor):
    if name.endswith(("_min", "_max")):  # Gemma 4's clipping, tight enough to matter
        tensor.uniform_(1, 2).mul_(-1 if name.endswith("_min") else 1)
    elif tensor.ndim < 2:
        tensor += torch.randn_like(tensor) * 0.2
        if "std_" in name:  # transformers may leave these uninitialized
            tensor.normal_(1, 0.3)
    elif re.search(r"embed_tokens|pos_embed|position_embedding", name):
        tensor.normal_(0, 0.3)
    else:
        inputs = tensor.shape[-1] if "experts" in name else tensor[0].numel()
        tensor.normal_(0, (8 if name.endswith("mlp.gate.weight") else 1.3) * inputs**-0.5)


def _with_siglip_names(tensors):
    pattern = r"^(model\.)?vision_tower\.(vision_model\.)?"
    return {re.sub(pattern, "vision_tower.vision_model.", n): t for n, t in tensors.items()}


def chat(text, *images):
    return Chat([{"role": "user", "content": text}], images=[*map(saved, images)])


class Reference:
    """transformers' processor and model."""

    def __init__(self, folder, dtype=torch.float32):
        auto = transformers.AutoModelForImageTextToText
        self.model = auto.from_pretrained(folder, dtype=dtype)
        name = _processor_name(self.model.config.model_type)
        names = dict(zip(("image_token", "boi_token", "eoi_token"), _TOKENS[name], strict=False))
        if name == "Gemma4":  # its processor insists on these, even with no audio
            names |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<|endoftext|>")
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
            folder, extra_special_tokens=names, pad_token="<|endoftext|>"
        )
        images = transformers_internals.find(f"{name}ImageProcessorPil").from_pretrained(folder)
        parts = {"image_processor": images, "tokenizer": tokenizer}
        if name == "Gemma3":
            parts["image_seq_length"] = self.model.config.mm_tokens_per_image
        else:
            parts["video_processor"] = None
        if name == "Gemma4":
            parts["feature_extractor"] = None

        class WithoutVideo(getattr(transformers, f"{name.replace('2', '3')}Processor")):
            def check_argument_for_proper_class(self, name, argument):
                """A video processor would need torchvision."""

        self.processor = WithoutVideo(**parts)
        self._template = json.loads((folder / "chat_template.json").read_text())["chat_template"]

    def inputs(self, text, *images, **options):
        parts = [
            {"type": "image"} if part == IMAGE else {"type": "text", "text": part}
            for part in re.split(f"({IMAGE})", text)
        ]
        prompt = self.processor.tokenizer.apply_chat_template(
            [{"role": "user", "content": parts}], chat_template=self._template, tokenize=False
        )
        return self.processor(
            text=[prompt],
            images=[list(images)],
            return_tensors="pt",
            return_mm_token_type_ids=True,
            **options,
        )

    @torch.inference_mode()
    def features(self, inputs):
        """All the images' rows, each with its DeepStack features."""
        sizes = [inputs[key] for key in ("image_grid_thw", "image_position_ids") if key in inputs]
        output = self.model.model.get_image_features(inputs["pixel_values"], *sizes)
        levels = [output.pooler_output, *output.get("deepstack_features", ())]
        return torch.cat([torch.cat([*map(torch.atleast_2d, level)]) for level in levels], dim=1)

    @torch.inference_mode()
    def logprobs(self, inputs, reply):
        """Of every token but the first, in the prompt and then the reply."""
        inputs = {key: value for key, value in inputs.items() if key != "attention_mask"}
        inputs.pop("num_soft_tokens_per_image", None)
        for key in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
            more = reply if key == "input_ids" else [0] * len(reply)
            inputs[key] = torch.cat([inputs[key], torch.tensor([more])], dim=1)
        rows = self.model(**inputs).logits[0, :-1].float().log_softmax(-1)
        return rows[range(len(rows)), inputs["input_ids"][0, 1:]]
