"""Times single kernels on a GPU, at the sizes of a Llama 8B, and tunes their tiles."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from typing import Any

import torch
import triton
from torch import Tensor
from torch.nn import functional

from bench.gpu.figures import Stage, run_stage
from tercet_kernels.caches import BLOCK_SIZE, KVSpec
from tercet_kernels.capture import run_at_once
from tercet_kernels.gpu import attention, matmul, tiles
from tercet_kernels.gpu.operations import TritonOperations
from tercet_kernels.gpu.padding import Buffers
from tercet_kernels.gpu.tiles import Target, Tiling
from tercet_kernels.interface import Batch, Capacity, Span
from tercet_kernels.quantized import Quantized
from tercet_kernels.quantizer import quantize
from tercet_kernels.selection import choose_backend

Work = Callable[[Target], Tensor]
_LAYER = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)  # together, more than an L2 cache


def backend_of(stage: Stage) -> Any:
    return choose_backend("triton", stage.device, stage.dtype, None, 2)


class AttentionCase:
    """Sequences of these lengths: all of their rows, or only the last."""

    def __init__(self, stage: Stage, lengths: list[int], *, decode: bool) -> None:
        self.backend = backend = backend_of(stage)
        self.heads, kv_heads, self.head_dim = (32, 8, 128) if stage.on_gpu else (2, 1, 16)
        layout = backend.cache_layout([KVSpec(kv_heads, self.head_dim)])
        spans, blocks = [], 0
        for length in lengths:
            table = tuple(range(blocks, blocks := blocks + triton.cdiv(length, BLOCK_SIZE)))
            spans.append(Span(length - 1, 1, [table], 1) if decode else Span(0, length, [table], 1))
        [self.cache] = backend.caches(layout, blocks)
        self.cache.data.normal_()
        rows = sum(span.length for span in spans)
        self.queries = self.cache.data.new_empty(rows, self.heads * self.head_dim).normal_()
        capacity = Capacity(rows, len(spans), max(lengths))
        buffers = Buffers(capacity, layout, backend.device, backend.dtype)
        self._inputs = buffers.inputs(buffers.load(Batch([0] * rows, spans)))

    def __call__(self, target: Target) -> Tensor:
        ops = TritonOperations(self._inputs, target, run_at_once)
        return ops.attention(self.queries, self.cache, self.head_dim**-0.5)


def prefill_attention(stage: Stage) -> None:
    case = AttentionCase(stage, [tokens := stage.size(4096, 32)], decode=False)
    # [1, heads, tokens, head_dim] each. KV heads are repeated, as PyTorch is fastest that way.
    stored = case.cache.data.permute(1, 2, 0, 3, 4).flatten(2, 3)
    keys, values = stored.repeat_interleave(case.heads // stored.shape[1], dim=1)[:, None]
    queries = case.queries.unflatten(1, (case.heads, -1)).transpose(0, 1)[None].contiguous()
    theirs = partial(functional.scaled_dot_product_attention, queries, keys, values, is_causal=True)
    ours = partial(case, case.backend.target)
    torch.testing.assert_close(ours(), theirs()[0].transpose(0, 1).flatten(1), atol=0.03, rtol=0.03)
    seconds = stage.seconds(ours), stage.seconds(theirs)
    source = f"{tokens} tokens: {seconds[0] * 1e3:.2f} ms and {seconds[1] * 1e3:.2f} ms"
    stage.report("prefill attention / PyTorch's", seconds[1] / seconds[0], source, 0.8)


def decode_attention(stage: Stage) -> None:
    bandwidth, crowd = stage.bandwidth(), stage.size(255, 1)
    short, long = stage.size(512, 16), stage.size(65536, 512)
    for name, lengths in ("even", [short] * (crowd + 1)), ("one long", [long] + [short] * crowd):
        case = AttentionCase(stage, lengths, decode=True)
        seconds = stage.seconds(partial(case, case.backend.target))
        share = case.cache.data.nbytes / seconds / bandwidth
        stage.report(f"decode attention, {name} / bandwidth", share, f"{seconds * 1e6:.0f} us")


def layer_products(stage: Stage, format: str, rows: int) -> tuple[Work, Any, int]:
    """A layer's four products, one of its matrices, and the bytes of them all."""
    backend, matrices = backend_of(stage), []
    for shape in _LAYER if stage.on_gpu else [(32, 128)]:
        weight: Any = torch.randn(shape, device=backend.device)
        if format == "fp8":
            scales = weight.new_ones(shape[0], shape[1] // 128)
            weight = Quantized.from_codes(
                "fp8", weight.to(torch.float8_e4m3fn).view(torch.uint8), scales
            )
        elif format != "floats":
            weight = quantize(weight, int(format.removeprefix("int")), backend.device)
        matrices.append(backend.matrix(weight))
    inputs = [
        torch.randn(rows, m.inputs, device=backend.device).to(backend.dtype) / 64 for m in matrices
    ]

    def work(target: Target) -> Tensor:
        return [
            matmul.linear(x, matrix, target) for x, matrix in zip(inputs, matrices, strict=True)
        ][-1]

    size = sum(each.nbytes for matrix in matrices for each in matrix if isinstance(each, Tensor))
    return work, matrices[0], size


def products(stage: Stage, format: str) -> None:
    target, (work, _, size) = backend_of(stage).target, layer_products(stage, format, 1)
    seconds = stage.seconds(partial(work, target))
    share, source = size / seconds / stage.bandwidth(), f"{seconds * 1e6:.0f} us a layer"
    stage.report(f"{format} products, 1 row / bandwidth", share, source)
    work, _, _ = layer_products(stage, format, rows := stage.size(2048, 33))
    seconds, weights = stage.seconds(partial(work, target)), sum(a * b for a, b in _LAYER)
    source = f"{seconds * 1e3:.2f} ms a layer"
    stage.report(
        f"{format} products, {rows} rows, TFLOP/s", 2e-12 * rows * weights / seconds, source
    )


def tune(stage: Stage, name: str, work: Work, candidates: Iterable[Tiling]) -> None:
    """A candidate must give the default's result, and beat it by more than the noise."""
    target = backend_of(stage).target._replace(tuned={})
    expected, default = work(target).float(), stage.seconds(partial(work, target))
    times = {}
    for tiling in [*candidates][: stage.size(99, 1)]:
        run = partial(work, target._replace(tuned={name: tiling}))
        try:
            error = (run().float() - expected).norm() / expected.norm()
        except triton.OutOfResources:
            continue
        if not error < 0.01:
            raise AssertionError(f"{name} is wrong with {tiling}: its error is {error}")
        times[tiling] = stage.seconds(run)
        print(f"{name}: {tiling}: {default / times[tiling]:.2f} times the default's speed")
    best = min(times, key=times.__getitem__)
    is_better = times[best] < 0.98 * default or not stage.on_gpu

    copy = stage.out / tiles.TABLE.name
    table = json.loads((tiles.TABLE if stage.on_gpu or not copy.exists() else copy).read_text())
    entries = table.setdefault(f"sm_{target.capability}", {})
    entries.pop(name, None)
    entries |= {name: best._asdict()} if is_better else {}
    for path in [copy, tiles.TABLE] if stage.on_gpu else [copy]:
        path.write_text(json.dumps(table, indent=2, sort_keys=True) + "\n")
    stage.report(f"{name}, tuned / default", default / times[best], str(best))


def tune_product(stage: Stage, format: str, *, few: bool) -> None:
    work, matrix, _ = layer_products(stage, format, 1 if few else stage.size(2048, 33))
    if few:
        depths = [128] if format == "fp8" else [128, 256]
        sizes = product([(16, 32, 2), (16, 64, 4), (16, 128, 8)], depths, [3, 5])
    else:
        depths = [128] if format == "fp8" else [64, 128]
        sizes = product([(128, 64, 4), (128, 128, 8), (256, 128, 8)], depths, [3])
    candidates = (Tiling(rows, outputs, d, warps, s) for (rows, outputs, warps), d, s in sizes)
    tune(stage, matmul.tiling_name(matrix, few=few), work, candidates)


def tune_attention(stage: Stage, *, decode: bool) -> None:
    lengths = [stage.size(2048, 32)] * stage.size(64, 1) if decode else [stage.size(4096, 32)]
    case = AttentionCase(stage, lengths, decode=decode)
    shapes = [(16, 2), (16, 4)] if decode else [(64, 4), (128, 8)]
    sizes = product(shapes, [32, 64, 128] if decode else [64, 128], [2, 3])
    candidates = (Tiling(rows, 0, keys, warps, stages) for (rows, warps), keys, stages in sizes)
    tune(stage, attention.tiling_name(case.head_dim, 2, decode=decode), case, candidates)


FORMATS = "int4", "fp8", "int8", "floats"  # cuBLAS has the last, for comparison
STAGES = {
    "speed": [prefill_attention, decode_attention, *(partial(products, format=f) for f in FORMATS)],
    "tune": [
        *(partial(tune_attention, decode=decode) for decode in (False, True)),
        *(partial(tune_product, format=f, few=few) for few in (True, False) for f in FORMATS[:3]),
    ],
}

if __name__ == "__main__":
    run_stage(STAGES)
