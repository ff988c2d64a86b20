"""Compiles, with no GPU, every kernel that a model launches. Arguments: 80 float16:64:4 ...

Each model is a dtype, a head size and, if it is quantized, its bits.

A model of meta tensors goes through the real backend, once for each CUDA graph size, and each
launch becomes a compilation. So the configurations are the launched ones. Meta tensors cannot be
read, which also shows that a step never synchronizes with the device, as a CUDA graph requires.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tercet_engine.models.decoder import load_decoder
from tercet_engine.models.families.registry import read_architecture
from tercet_engine.models.weights.safetensors import Weights
from tercet_kernels.gpu import programs, transfers
from tercet_kernels.gpu.attention import Hardware
from tercet_kernels.gpu.backend import TritonBackend
from tercet_kernels.interface import Capacity, SamplingRow

SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
HEADS = {"64": (15, 5, 64), "128": (32, 8, 128), "256": (8, 1, 256)}


class NoWeights(Weights):
    def __contains__(self, name):
        return True

    def read(self, name, *shape, dtype=None):
        return torch.empty(shape, dtype=dtype, device="meta")


def compile_model(dtype, heads, bits, hardware):
    backend = TritonBackend(torch.device("meta"), dtype)
    backend.graphs, backend.hardware = True, hardware
    names = ["num_attention_heads", "num_key_value_heads", "head_dim"]
    config = dict(zip(names, heads, strict=True), hidden_size=heads[0] * heads[2])
    config |= {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 128256}
    if heads[2] == 256:  # one model stands for those with experts and QK norm
        config |= {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2}
    architecture = read_architecture(config)
    decoder = load_decoder(architecture, NoWeights([]), backend, 4096, bits)
    caches = backend.caches(backend.cache_layout(decoder.cache_specs), 100_000)
    backend.record(lambda ops: decoder.forward(ops, caches), Capacity(2048, 256, 4096))
    for rows in 1, 16, 17:
        logits = torch.empty(rows, 128256, dtype=dtype, device="meta")
        backend.sample(logits, [SamplingRow(logprobs=rows)] * rows)


def main(architecture, *models):
    target, compiled = GPUTarget("cuda", int(architecture), 32), {}
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    launch = triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        binary = launch(kernel, *arguments, warmup=True, **options)
        assert binary.asm["cubin"]
        compiled[binary.hash] = {
            "name": binary.name,
            "dtype": dtype,
            "head_dim": heads[2],
            "spare_shared_bytes": hardware.shared_bytes - binary.metadata.shared,
            "tensor_cores": "mma." in binary.asm["ptx"],
        }

    triton.JITFunction.run = compile_only
    programs.Capture = lambda device: lambda run: run()
    transfers.Transfers.download = lambda _, source: None
    hardware = Hardware(132, SHARED_BYTES[target.arch])
    for dtype, head_dim, *bits in (model.split(":") for model in models):
        heads = HEADS[head_dim]
        compile_model(getattr(torch, dtype), heads, int(bits[0]) if bits else None, hardware)
    print(json.dumps(list(compiled.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
