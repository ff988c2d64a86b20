"""Experts that are stored as one tensor for each layer."""

import re

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.engine.models.families import rewrite, write_family
from tests.engine.models.logits import BACKENDS, TOKENS, our_logits

EXACT = BACKENDS[0]


def fused(stored, transposed):
    def stacked(layer, kind):
        return torch.stack([stored[f"{layer}.{number}.{kind}_proj.weight"] for number in range(5)])

    tensors = {name: t for name, t in stored.items() if not re.search(r"experts\.\d", name)}
    for layer in {name.partition(".experts.")[0] + ".experts" for name in stored.keys() - tensors}:
        gate_up = torch.cat([stacked(layer, "gate"), stacked(layer, "up")], dim=1)
        for name, tensor in ("gate_up_proj", gate_up), ("down_proj", stacked(layer, "down")):
            tensors[f"{layer}.{name}"] = tensor.mT if transposed else tensor
    return tensors


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("size", [48, 64, 32], ids=["oblong", "square down", "square gate_up"])
def test_fused_experts_give_the_logits_of_separate_ones(tmp_path, size, transposed):
    model = write_family(tmp_path, "qwen3_moe", moe_intermediate_size=size)
    expected = our_logits(model, *EXACT, TOKENS)
    rewrite(model, lambda stored: fused(stored, transposed))
    assert our_logits(model, *EXACT, TOKENS).equal(expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_fused_experts_in_fp8_give_the_logits_of_their_dequantized_weights(tmp_path, transposed):
    packed, random = {}, torch.Generator().manual_seed(0)

    def requantize(stored):
        packed.update(stored := fused(stored, transposed))
        for name in [name for name in stored if ".experts." in name]:
            total, height, width = stored[name].shape
            scales = torch.rand(total, -(-height // 128), -(-width // 128), generator=random) + 0.5
            codes = stored[name].to(torch.float8_e4m3fn)
            packed.update({name: codes, f"{name}_scale_inv": scales})
            each = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
            stored[name] = codes.float() * each[:, :height, :width]
        return stored

    model = rewrite(write_family(tmp_path, "qwen3_moe", moe_intermediate_size=256), requantize)
    expected = our_logits(model, *EXACT, TOKENS)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    rewrite(model, lambda _: packed, quantization_config=settings)
    assert our_logits(model, *EXACT, TOKENS).equal(expected)


def test_mistral_small_4s_static_fp8_gives_the_logits_of_its_dequantized_weights(tmp_path):
    """Each matrix has one scale, and one more for its inputs."""
    packed, random = {}, torch.Generator().manual_seed(0)

    def requantize(stored):
        packed.update(stored := fused(stored, False))
        for name in [name for name in stored if re.search(r"_proj(_with_mqa)?\b", name)]:
            is_fused, codes = ".experts." in name, stored[name].to(torch.float8_e4m3fn)
            scales = (torch.rand((5, 1, 1) if is_fused else (), generator=random) + 0.5).bfloat16()
            module = f"{name}_" if is_fused else name.removesuffix("weight")
            packed.update({name: codes, f"{name}_scale_inv": scales})
            packed[f"{module}activation_scale"] = scales.squeeze()
            stored[name] = codes.float() * scales.float()
        return stored

    model = write_family(tmp_path, "mistral4", n_routed_experts=5, n_group=1, topk_group=1)
    expected = our_logits(rewrite(model, requantize), *EXACT, TOKENS)
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    rewrite(model, lambda _: packed, quantization_config=settings)
    assert our_logits(model, *EXACT, TOKENS).equal(expected)


def test_mxfp4_gives_the_logits_of_the_weights_that_transformers_unpacks(tmp_path):
    packed, random = {}, torch.Generator().manual_seed(0)

    def requantize(stored):
        for name, tensor in stored.items():
            if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
                packed[name] = tensor
                continue
            groups = len(tensor), tensor.shape[2], tensor.shape[1] // 32
            blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8, generator=random)
            scales = torch.randint(121, 125, groups, dtype=torch.uint8, generator=random)
            packed.update({f"{name}_blocks": blocks, f"{name}_scales": scales})
            stored[name] = convert_moe_packed_tensors(blocks, scales)
        return stored

    model = rewrite(write_family(tmp_path, "gpt_oss"), requantize)
    expected = our_logits(model, *EXACT, TOKENS)
    rewrite(model, lambda _: packed, quantization_config={"quant_method": "mxfp4"})
    assert our_logits(model, *EXACT, TOKENS).equal(expected)
