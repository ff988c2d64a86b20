"""Compiles the kernels with no GPU, at the sizes of published models. Arguments: 90 [CASE ...]

Tensors with no data go through the real backend, once for each CUDA graph size, and each launch
becomes a compilation. So the configurations are the launched ones.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tercet_kernels.caches import IndexSpec, KVSpec, LatentSpec, StateSpec
from tercet_kernels.gpu import programs, transfers
from tercet_kernels.gpu.backend import TritonBackend
from tercet_kernels.gpu.tiles import Target, read_tuned
from tercet_kernels.interface import Capacity, ClampedSwiGLU, Routing, SamplingRow
from tercet_kernels.quantizer import quantize
from tests.kernels.cases import LAYOUTS, rope_table, weight_of

SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
_MMA_TYPE = r"mma\S*\.f32\.(\w+)\.|tcgen05\.mma\S*kind::(\w+)"


def run(backend, forward, width, *specs):
    caches = backend.caches(backend.cache_layout(specs), 100_000)
    capacity = Capacity(2048, 256, 32768)
    backend.record(lambda ops: forward(ops, ops.input_features(0, width), *caches), capacity)


def constant(backend, *shape):
    return backend.constant(torch.zeros(shape))


def attention(backend, heads=32, kv_heads=8, head_dim=128, window=None, sinks=False, **options):
    table = rope_table(backend, torch.zeros(head_dim // 2))
    options["sinks"] = constant(backend, heads) if sinks else None

    def forward(ops, x, cache):
        queries = ops.rope_and_store(x, ops.rotations(table), cache)
        return ops.attention(queries, cache, 0.1, window, **options)

    run(backend, forward, (heads + 2 * kv_heads) * head_dim, KVSpec(kv_heads, head_dim, window))


def whisper(backend):
    norm = constant(backend, 1280)
    run(backend, lambda ops, x: ops.activate(ops.layer_norm(x, norm, norm, 1e-5), "gelu_erf"), 1280)


def latent(backend):
    absorbing = backend.stack([torch.zeros(512, 128)] * 20)

    def forward(ops, x, cache):
        ops.store(ops.split(x, 576, 19 * 576)[0], cache)
        ops.head_linear(ops.split(x, 20 * 128, 20 * 448)[0], absorbing)
        return ops.attention(x, cache, 0.1)

    run(backend, forward, 20 * 576, LatentSpec(576, 512))


def sparse(backend):
    def forward(ops, x, cache, index):
        groups = ops.top_groups(ops.split(x, 512, 3584)[0], index, 512)
        return ops.attention(x, cache, 0.1, groups=(groups, 4))

    run(backend, forward, 4096, KVSpec(2, 256), IndexSpec(128, 4))


def recurrent(backend):
    weights, decay, norm = (constant(backend, *shape) for shape in [(4, 8192), (2, 32), (32, 128)])

    def forward(ops, x, _, tail, state):
        x, ba = ops.split(x, 8192, 64)
        qkv = ops.split(ops.activate(ops.causal_conv(x, weights, tail), "silu"), 2048, 2048, 4096)
        ops.selective_scan(*qkv, ops.split(ba, 32, 32)[0], constant(backend, 3, 32), state, 16)
        y = ops.head_norm(ops.gated_delta_rule(*qkv, ba, decay, state, 16), norm, 1e-6)
        return ops.head_sums(ops.add_rms_norm(y, y, norm.flatten(), 1e-6)[0], 4)

    run(backend, forward, 8256, KVSpec(2, 256), StateSpec(3 * 8192), StateSpec(32 * 128 * 128))


def product(backend, layout):
    weight = torch.zeros(1024, 2048)
    weight = quantize(weight, 4, weight.device) if layout == "int4" else weight
    matrix = backend.matrix(weight_of(layout, 1024, 2048) if layout in LAYOUTS else weight)
    run(backend, lambda ops, x: ops.add(ops.linear(x, matrix), ops.embed(matrix)[:, :1024]), 2048)


def experts(backend, layout):
    weight = weight_of(layout, 512, 512) if layout else torch.zeros(512, 512)
    stacks = [backend.stack([w] * 32, torch.zeros(32, 512)) for w in (weight, weight)]
    stacks[1] = stacks[1]._replace(inputs=256)
    routing = (
        Routing(8, True, "sigmoid", constant(backend, 32), 8, 4) if layout else Routing(4, True)
    )
    activation = ClampedSwiGLU(1.7, 7) if layout else "gelu"
    run(
        backend,
        lambda ops, x: ops.experts(*ops.split(x, 512, 32), *stacks, routing, activation),
        544,
    )


def sampling(backend):
    for rows in 1, 16, 17:
        logits = torch.empty(rows, 128256, dtype=backend.dtype, device="meta")
        backend.sample(logits, [SamplingRow(logprobs=rows)] * rows)


def changed(backend, **changes):
    backend.fp8_kv = changes.pop("fp8_kv", False)
    backend.dtype = changes.pop("dtype", backend.dtype)
    backend.target = backend.target._replace(**changes)
    return backend


CASES = {
    "Llama": attention,
    "gpt-oss": lambda backend: attention(backend, 64, 8, 64, window=128, sinks=True),
    "Gemma 3": lambda backend: attention(backend, 8, 4, 256, window=1024, bidirectional=True),
    "Gemma 4": lambda backend: attention(backend, 16, 2, 512),
    "FP8 cache": lambda backend: attention(changed(backend, fp8_kv=True, dtype=torch.float16)),
    "exact attention": lambda backend: attention(changed(backend, exact=True)),
    "exact product": lambda backend: product(changed(backend, exact=True), None),
    "Whisper": whisper,
    "latent": latent,
    "sparse": sparse,
    "recurrent": recurrent,
    **{name: lambda backend, name=name: product(backend, name) for name in ("int4", *LAYOUTS)},
    "experts": lambda backend: experts(backend, None),
    "experts in MXFP4": lambda backend: experts(backend, "MXFP4"),
    "sampling": sampling,
}


def describe(binary):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, file.name]
        usage = subprocess.check_output([*dump, "--dump-resource-usage"], text=True)
        has_wgmma = "wgmma" in binary.asm["ptx"]
        sass = subprocess.check_output([*dump, "--dump-sass"], text=True) if has_wgmma else ""
    usage = dict(re.findall(r"(\w+):(\d+)", usage))
    ptx = binary.asm["ptx"]
    return {
        "name": binary.name,
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "spare_shared_bytes": SHARED_BYTES[binary.metadata.target.arch] - binary.metadata.shared,
        "tensor_cores": sorted({*map("".join, re.findall(_MMA_TYPE, ptx))}),
        # ptxas falls back on waiting for each one, if it cannot prove that they may overlap.
        "serial_wgmma": 1 < sass.count("GMMA.") <= sass.count("WARPGROUP.DEPBAR"),
        "async_loads": "cp.async" in ptx,
    }


def main(architecture, *names):
    gpu, compiled = GPUTarget("cuda", int(architecture), 32), {}
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: gpu,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    launch = triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        binary = launch(kernel, *arguments, warmup=True, **options)
        if binary.hash not in compiled:
            compiled[binary.hash] = {"case": name, **describe(binary)}

    triton.JITFunction.run = compile_only
    programs.Capture = lambda device: lambda runs: [run(None) for run in runs]
    transfers.Transfers.download = lambda _, source: None
    for name in names or CASES:
        backend = TritonBackend(torch.device("meta"), torch.bfloat16)
        backend.graphs = True
        backend.target = Target(gpu.arch, 132, SHARED_BYTES[gpu.arch], tuned=read_tuned(gpu.arch))
        CASES[name](backend)
    print(json.dumps({"triton": triton.__version__, "binaries": [*compiled.values()]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
