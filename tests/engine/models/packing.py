"""Writes AWQ and GPTQ checkpoints, one quantized value at a time."""

import re
import shutil

import numpy as np
import torch

from tests.engine.models.families import rewrite

SCHEMES = {
    "awq": {"quant_method": "awq", "version": "gemm", "group_size": 32, "zero_point": True},
    "gptq": {"quant_method": "gptq", "group_size": -1, "desc_act": False},
    "gptq in the order of activation": {"quant_method": "gptq", "group_size": 32, "desc_act": True},
    "gptq_v2": {"quant_method": "gptq", "group_size": 64, "checkpoint_format": "gptq_v2"},
}


def pack(codes, order=range(8)):
    """Pack a row's values into int32s, as many to each as `order` has, lowest bits first."""
    count = len(order)
    words = np.zeros((len(codes), codes.shape[1] // count), np.uint32)
    for place, which in enumerate(order):
        words |= codes[:, which::count].astype(np.uint32) << 32 // count * place
    return torch.from_numpy(words.view(np.int32))


def quantized(name, outputs, inputs, scheme):
    """A module's packed tensors, and its dequantized weight."""
    random = np.random.default_rng(list(name.encode()))
    size = inputs if scheme["group_size"] < 0 else scheme["group_size"]
    group_of, groups = np.arange(inputs) // size, -(-inputs // size)
    if scheme.get("desc_act"):  # modules that share an input share its permutation
        group_of = np.random.default_rng(inputs).permutation(group_of)
    zeros = random.integers(0, 16, (groups, outputs))
    codes = (zeros[group_of] + random.integers(-4, 5, (inputs, outputs))).clip(0, 15)
    scales = random.integers(3, 8, (groups, outputs)) / 128  # so bfloat16 holds each weight exactly
    stored = {"scales": torch.tensor(scales).half()}
    if scheme["quant_method"] == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        stored |= {"qweight": pack(codes, order), "qzeros": pack(zeros, order)}
    else:
        less = "checkpoint_format" not in scheme
        stored |= {"qweight": pack(codes.T).T, "qzeros": pack((zeros - less) % 16)}
        stored["g_idx"] = torch.tensor(group_of, dtype=torch.int32)
    return stored, torch.tensor((codes - zeros[group_of]) * scales[group_of]).T.bfloat16()


def pack_beside(floats, folder, scheme, pattern=r"_proj\.weight"):
    """Write a packed checkpoint, and give `floats` its dequantized weights."""
    packed = {}

    def requantize(tensors):
        for name, tensor in tensors.items():
            if re.search(pattern, name):
                stored, tensors[name] = quantized(name, *tensor.shape, scheme)
                packed.update({name.replace("weight", key): part for key, part in stored.items()})
            else:
                packed[name] = tensor
        return tensors

    model = shutil.copytree(rewrite(floats, requantize), folder)
    return rewrite(model, lambda _: packed, quantization_config={"bits": 4, **scheme})
