"""FP8, compressed-tensors and mixed GPTQ checkpoints, against their dequantized weights."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch

from tercet_engine import LoadError, open_engine
from tests.engine.models.families import rewrite, write_family
from tests.engine.models.logits import BACKENDS, TOKENS, ReferenceLogits, our_logits
from tests.engine.models.packing import pack
from tests.helpers import complete


def fp8(name, shape, random, *, block, scale_name="weight_scale"):
    """Each writer gives a module's tensors by their last names, and its dequantized weight."""
    block = [size if step < 0 else step for size, step in zip(shape, block, strict=True)]
    codes = torch.tensor(random.normal(0, 40, shape)).to(torch.float8_e4m3fn)
    grid = [-(-size // step) for size, step in zip(shape, block, strict=True)]
    scales = torch.tensor(2.0 ** random.integers(-9, -6, grid)).float()
    each = torch.kron(scales, torch.ones(block))[: shape[0], : shape[1]]
    stored = {"weight": codes, scale_name: scales.squeeze() if grid == [1, 1] else scales}
    return stored | {"input_scale": torch.ones(())}, codes.float() * each


def integers(shape, random, bits, group, *, symmetric=False, shuffled=False):
    outputs, inputs = shape
    group_of = np.arange(inputs) // (group or inputs)
    group_of = np.random.default_rng(inputs).permutation(group_of) if shuffled else group_of
    half, grid = 2 ** (bits - 1), (outputs, group_of.max() + 1)
    zeros = np.full(grid, half) if symmetric else random.integers(half - 3, half + 3, grid)
    codes, scales = random.integers(0, 2 * half, shape), 2.0 ** -random.integers(2, 4, grid) / half
    weight = torch.tensor((codes - zeros[:, group_of]) * scales[:, group_of])
    return codes, zeros, torch.tensor(scales), torch.tensor(group_of, dtype=torch.int32), weight


def compressed(name, shape, random, *, bits, group, packed=True, **options):
    codes, zeros, scales, group_of, weight = integers(shape, random, bits, group, **options)
    stored, order = {"weight_scale": scales.bfloat16()}, range(32 // bits)
    if packed:
        stored |= {"weight_packed": pack(codes, order), "weight_shape": torch.tensor(shape)}
    else:
        stored["weight"] = torch.tensor(codes - 128, dtype=torch.int8)
    if not options.get("symmetric"):
        signed = torch.tensor(zeros - 128, dtype=torch.int8)
        stored["weight_zero_point"] = pack(zeros.T, order).T if packed else signed
    return stored | ({"weight_g_idx": group_of} if options.get("shuffled") else {}), weight


def fp4(name, shape, random, *, codes_name, factor_name=None):
    codes, table = random.integers(0, 16, shape), np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    levels = torch.tensor(np.where(codes < 8, 1, -1) * table[codes % 8])
    stored = {codes_name: torch.tensor(codes[:, ::2] + 16 * codes[:, 1::2], dtype=torch.uint8)}
    if factor_name is None:
        exponents = torch.tensor(random.integers(121, 124, (shape[0], shape[1] // 32)))
        weight = levels * 2.0 ** (exponents - 127).repeat_interleave(32, 1)
        return stored | {"weight_scale": exponents.byte()}, weight
    scales = torch.tensor(random.uniform(20, 90, (shape[0], shape[1] // 16))).to(
        torch.float8_e4m3fn
    )
    factor = torch.tensor([1300.0] if "global" in factor_name else 1 / 1300)
    weight = levels * scales.float().repeat_interleave(16, 1) / 1300
    return stored | {"weight_scale": scales, factor_name: factor}, weight


def mixed_gptq(name, shape, random):
    if "0.self_attn.v_proj" in name:
        weight = torch.tensor(random.normal(0, 0.1, shape)).bfloat16()
        return {"weight": weight}, weight
    bits, group = (8, 32) if "up_proj" in name or "o_proj" in name else (4, None)
    codes, zeros, scales, group_of, weight = integers(shape, random, bits, group)
    order = range(32 // bits)
    stored = {"qweight": pack(codes, order).T, "qzeros": pack(zeros.T - 1, order)}
    return stored | {"scales": scales.T.half(), "g_idx": group_of}, weight


def mixed_modelopt(name, shape, random):
    if "mlp.up_proj" in name or "0.mlp.gate_proj" in name:
        return fp4(name, shape, random, codes_name="weight", factor_name="weight_scale_2")
    return fp8(name, shape, random, block=(128, 128) if "mlp" in name else (-1, -1))


def scheme(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


INT4, INT8 = (scheme("pack-quantized", type="int", num_bits=bits) for bits in (4, 8))
DYNAMIC = {r"+:.*(up|o)_proj": {"bits": 8, "group_size": 32}, r"-:.*0\.self_attn\.v_proj": {}}
FORMATS = {
    "FP8 by tensor": (partial(fp8, block=(-1, -1)), {"quant_method": "fp8"}),
    "FP8 by channel": (
        partial(fp8, block=(1, -1)),
        scheme("float-quantized", type="float", num_bits=8),
    ),
    "FP8 in uneven blocks": (
        partial(fp8, block=(40, 48), scale_name="weight_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [40, 48]},
    ),
    "ModelOpt": (partial(fp8, block=(-1, -1)), {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "ModelOpt in blocks": (partial(fp8, block=(128, 128)), {"quant_algo": "FP8_PB_WO"}),
    "ModelOpt NVFP4": (
        partial(fp4, codes_name="weight", factor_name="weight_scale_2"),
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    ),
    "ModelOpt, mixed": (
        mixed_modelopt,
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {
                "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"},
                "model.layers.0.mlp.up_proj": {"quant_algo": "NVFP4", "group_size": 16},
                "model.layers.0.mlp.down_proj": {"quant_algo": "FP8_PB_WO"},
            },
        },
    ),
    "NVFP4": (
        partial(fp4, codes_name="weight_packed", factor_name="weight_global_scale"),
        scheme("nvfp4-pack-quantized", type="float", num_bits=4, group_size=16),
    ),
    "MXFP4": (
        partial(fp4, codes_name="weight_packed"),
        scheme("mxfp4-pack-quantized", type="float", num_bits=4, group_size=32),
    ),
    "int4": (partial(compressed, bits=4, group=32, symmetric=True), INT4),
    "int4, asymmetric and shuffled": (partial(compressed, bits=4, group=32, shuffled=True), INT4),
    "int8, packed": (partial(compressed, bits=8, group=32), INT8),
    "int8 by channel": (
        partial(compressed, bits=8, group=None, packed=False),
        scheme("int-quantized", type="int", num_bits=8),
    ),
    "GPTQ with overrides": (
        mixed_gptq,
        {"quant_method": "gptq", "bits": 4, "group_size": -1, "dynamic": DYNAMIC},
    ),
}


def write_quantized(folder, name, family="qwen2"):
    (write, settings), random, packed = FORMATS[name], np.random.default_rng(0), {}

    def dequantized(tensors):
        for key, tensor in tensors.items():
            if key.endswith("_proj.weight"):
                stored, weight = write(key, tuple(tensor.shape), random)
                packed.update({key.replace("weight", last): its for last, its in stored.items()})
                tensors[key] = weight.float()
            else:
                packed[key] = tensor
        return tensors

    floats = rewrite(write_family(folder / "floats", family, intermediate_size=192), dequantized)
    packed["model.layers.0.self_attn.q_scale"] = torch.ones(())
    model = shutil.copytree(floats, folder / "packed")
    return rewrite(model, lambda _: packed, quantization_config=settings), floats


@pytest.mark.parametrize(
    ("name", "family"),
    [
        *((name, "qwen2") for name in FORMATS),
        ("FP8 in uneven blocks", "deepseek_v3"),
        ("int4", "qwen3_moe"),
    ],
)
def test_it_matches_its_dequantized_weights(tmp_path, name, family):
    model, floats = write_quantized(tmp_path, name, family)
    expected = ReferenceLogits(floats, TOKENS)
    assert expected.error(our_logits(model, *BACKENDS[0], TOKENS)) < expected.allowed["float32"]


@pytest.mark.usefixtures("forked_workers")
@pytest.mark.parametrize(
    "name",
    [
        "FP8 by channel",
        "ModelOpt in blocks",
        "NVFP4",
        "int8, packed",
        "GPTQ with overrides",
        "ModelOpt, mixed",
    ],
)
async def test_the_cpu_kernels_and_two_ranks_give_the_same_logprobs(tmp_path, name):
    found = []
    (model, floats), exact = (
        write_quantized(tmp_path, name),
        {"backend": "reference", "dtype": "float32"},
    )
    for folder, options in (floats, exact), (model, {}), (model, exact | {"tp": 2}):
        async with open_engine(folder, **options) as engine:
            reply = await complete(engine, TOKENS, echo=True, logprobs=0, max_tokens=0)
        found.append(np.array([token.logprob for token in reply.logprobs[1:]]))
    assert np.abs(found[1] - found[0]).mean() < 0.05
    assert np.abs(found[2] - found[0]).max() < 1e-3


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"format": "marlin-24"}, "marlin-24"),
        ({"transform_config": {"config_groups": {"u": {}}}}, "transforms"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (scheme("pack-quantized", type="int", num_bits=3), "int3"),
        (scheme("pack-quantized", type="int", num_bits=4, group_size=16), "groups of 16"),
    ],
)
async def test_what_cannot_be_read_is_refused_by_name(tiny, tmp_path, change, complaint):
    path = shutil.copytree(tiny, tmp_path / "model") / "config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"quantization_config": INT4 | change})
    )
    with pytest.raises(LoadError, match=complaint):
        async with open_engine(path.parent):
            pass
