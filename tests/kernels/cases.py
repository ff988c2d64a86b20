"""Runs single operations on any backend, to compare it with the reference."""

import random

import numpy as np
import pytest
import torch

from tercet_kernels.caches import BLOCK_SIZE, KVSpec
from tercet_kernels.interface import Batch, Capacity, RopeTable, Routing, SamplingRow, Span
from tercet_kernels.quantized import GRID_WIDTHS, Quantized
from tercet_kernels.quantizer import quantize

EXACT = 1e-5


def noise(*shape, seed=0):
    """Values that bfloat16 holds exactly, so that both backends start from the same ones."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16().float()


def run(backend, build, inputs, spans=None, adapters=(), **batch):
    """Run the forward function that `build` makes for this backend, on `inputs` as embeddings."""
    rows, width = inputs.shape
    table, forward = backend.matrix(torch.zeros(1, width)), build(backend)
    spans = spans or [Span(0, rows, [[0] * rows], True)]
    capacity = Capacity(
        rows,
        max(len(spans), sum(s.samples for s in spans)),
        16 * max(len(span.tables[0]) for span in spans),
    )

    def embedded(ops):
        # Triton's interpreter takes longer over a look-up than over most of what is tested.
        return ops.input_features(0, width) if backend.name == "triton" else ops.embed(table)

    program = backend.record(lambda ops: forward(ops, embedded(ops)), capacity)
    token_ids = [-1 - row for row in range(rows)]
    output = program(Batch(token_ids, spans, inputs, adapters=adapters, **batch))
    return output[:rows].to("cpu", torch.float32, copy=True)


def assert_close(actual, expected, tolerance):
    assert actual.shape == expected.shape
    error = (actual - expected).abs().amax(-1) / expected.abs().amax(-1).clamp(min=1)
    assert error.max() <= tolerance


def compare(backend, reference, build, inputs, tolerance=EXACT):
    assert_close(run(backend, build, inputs), run(reference, build, inputs), tolerance)


def linear(weight, bias=None):
    def build(backend):
        matrix = backend.matrix(weight, bias)
        return lambda ops, x: ops.linear(x, matrix)

    return build


def table_rows(backend, weight, token_ids):
    table, count = backend.matrix(weight), len(token_ids)
    program = backend.record(lambda ops: ops.embed(table), Capacity(count, 1, 16 * count))
    return program(Batch(list(token_ids), [Span(0, count, [[0] * count], 0)]))[:count].cpu()


def norms(width, output):
    """`output` picks RMSNorm (0), or the fused add-and-norm's result (1) or residual (2)."""

    def build(backend):
        weight = backend.constant(noise(width, seed=1))

        def forward(ops, x):
            normed = ops.rms_norm(x, weight, 1e-2)
            return [normed, *ops.add_rms_norm(normed, x, weight, 1e-2)][output]

        return forward

    return build


def routed(bits):
    """Experts and then adapters, of odd sizes. Some matrices get many rows, and some get none."""

    def stack(backend, count, *shape):
        weights = [noise(*shape, seed=seed) / 8 for seed in range(count)]
        cpu = torch.device("cpu")
        return backend.stack(quantize(w, bits, cpu) if bits else w for w in weights)

    def build(backend):
        router = backend.matrix(noise(5, 70, seed=9) / 4, torch.tensor([9.0, 0, 0, -99, 0]))
        experts = stack(backend, 5, 2 * 33, 70), stack(backend, 5, 70, 33)
        adapters = stack(backend, 3, 7, 70), stack(backend, 3, 70, 7)
        order = backend.constant(torch.arange(70).flip(0))

        def forward(ops, x):
            y = ops.experts(x, ops.linear(x, router), *experts, Routing(2, False))
            return ops.add_adapted(y, ops.columns(x, order), ops.adapters(), *adapters)

        return forward

    return build


def assert_routes_match(backend, reference, rows, bits, tolerance):
    adapters = [(-1, 2, 0, 2, 2, 2)[row % 6] for row in range(rows)]
    ours, theirs = (
        run(b, routed(bits), noise(rows, 70), None, adapters) for b in (backend, reference)
    )
    assert_close(ours, theirs, tolerance)


def rope_table(backend, frequencies):
    count = len(frequencies)
    columns = frequencies, torch.ones(count), torch.zeros(count, dtype=torch.int32)
    return RopeTable(*map(backend.constant, columns))


def cache_of(backend, spec, blocks):
    return backend.caches(backend.cache_layout([spec]), blocks)[0]


class Attention:
    """RoPE and attention for several sequences, over blocks in a shuffled order."""

    def __init__(self, heads, kv_heads, head_dim, lengths):
        self.spec = KVSpec(kv_heads, head_dim)
        width = (heads + 2 * kv_heads) * head_dim
        self.inputs = [noise(length, width, seed=seed) for seed, length in enumerate(lengths)]
        counts = [-(-length // BLOCK_SIZE) for length in lengths]
        self.blocks = random.Random(0).sample(range(sum(counts)), sum(counts))
        self.tables = [self.blocks[sum(counts[:i]) :][:count] for i, count in enumerate(counts)]
        self.frequencies = 0.7 ** torch.arange(head_dim // 2)

    def run(self, backend, chunks, *, attend=True, cache=None, window=None):
        """Each sequence's rows, computed `chunks[i]` at a time."""
        cache = cache_of(backend, self.spec, len(self.blocks)) if cache is None else cache
        table = rope_table(backend, self.frequencies)

        def forward(ops, x):
            queries = ops.rope_and_store(x, ops.rotations(table), cache)
            scale = self.spec.head_dim**-0.5
            return ops.attention(queries, cache, scale, window) if attend else queries

        outputs = [[] for _ in self.inputs]
        for step in range(max(map(len, self.inputs))):
            parts = {i: x[step * chunks[i] :][: chunks[i]] for i, x in enumerate(self.inputs)}
            parts = {i: part for i, part in parts.items() if len(part)}
            if not parts:
                break
            spans = [Span(step * chunks[i], len(p), [self.tables[i]], 1) for i, p in parts.items()]
            rows = run(backend, lambda _: forward, torch.cat(list(parts.values())), spans)
            for i, its_rows in zip(parts, rows.split([s.length for s in spans]), strict=True):
                outputs[i].append(its_rows)
        return torch.cat([rows for output in outputs for rows in output])


def random_mask(vocabulary, share):
    """A token mask that allows the last token, and this share of the others."""
    allowed = np.random.default_rng(0).random(-(-vocabulary // 32) * 32) < share
    allowed[vocabulary - 1] = True
    return np.packbits(allowed, bitorder="little").view(np.int32)


def assert_picks_match(backend, reference, rows, vocabulary):
    pick = random.Random(vocabulary)
    logits = torch.randn(rows, vocabulary, generator=torch.Generator().manual_seed(0)) * 4
    masks = [random_mask(vocabulary, share) for share in (0, 0.001, 0.5, 0.99)]
    draws = [
        SamplingRow(
            seed=pick.getrandbits(52),
            temperature=pick.choice([0, 0.3, 1, 1.2]),
            top_k=pick.choice([0, 2, 40]),
            top_p=pick.choice([1, 0.9, 0.3]),
            min_p=pick.choice([0, 0.05]),
            repetition_penalty=pick.choice([1, 1.5]),
            presence_penalty=pick.choice([0, 1]),
            frequency_penalty=pick.choice([0, -0.5]),
            prompt=pick.choices(range(vocabulary), k=9),
            output=pick.choices(range(vocabulary), k=9),
            bias={pick.randrange(vocabulary): 5.0},
            mask=pick.choice([None, None, *masks]),
            logprobs=pick.choice([None, 0, 20]),
        )
        for _ in logits
    ]
    samples = backend.sample(logits.to(backend.device), draws).wait()
    for actual, expected in zip(samples, reference.sample(logits, draws).wait(), strict=True):
        assert actual.token_id == expected.token_id
        assert actual.logprob == pytest.approx(expected.logprob, abs=1e-4)
        assert list(dict(actual.top_logprobs)) == list(dict(expected.top_logprobs))
        assert dict(actual.top_logprobs) == pytest.approx(dict(expected.top_logprobs), abs=1e-4)


def plain(forward):
    """For a forward function that has no weights."""
    return lambda backend: forward


def on_views(backend):
    """Each operation on two ranges of a wider buffer's columns."""
    weight, matrix = backend.constant(noise(30, seed=1)), backend.matrix(noise(7, 30, seed=2))
    heads, order = (
        backend.constant(noise(2, 10, seed=3)),
        backend.constant(torch.tensor([29, 0, 4])),
    )
    stack = backend.stack([noise(70, 10, seed=seed) for seed in range(3)], noise(3, 70))
    return {
        "split": lambda ops, x, y: ops.split(y, 4, 21, 5)[1],
        "concat": lambda ops, x, y: ops.concat([x, ops.split(y, 24, 6)[1], y], heads=3),
        "columns": lambda ops, x, y: ops.columns(x, order),
        "host_call": lambda ops, x, y: ops.host_call(x, lambda rows: rows[:, :2] * 2, 2),
        "add": lambda ops, x, y: ops.add(x, y),
        "scale": lambda ops, x, y: ops.scale(x, -0.3),
        "multiply": lambda ops, x, y: ops.multiply(x, y),
        "multiply heads": lambda ops, x, y: ops.multiply(x, ops.split(y, 27, 3)[1]),
        "head_sums": lambda ops, x, y: ops.head_sums(x, 3),
        "activate": lambda ops, x, y: ops.activate(x, "tanh"),
        "gated": lambda ops, x, y: ops.gated(x, "gelu"),
        "add_rms_norm": lambda ops, x, y: ops.add_rms_norm(x, y, weight, 1e-2)[0],
        "head_norm": lambda ops, x, y: ops.head_norm(x, heads, 1e-2),
        "rope": lambda ops, x, y: ops.rope(x, ops.split(y, 20, 10)[1]),
        "linear": lambda ops, x, y: ops.linear(x, matrix),
        "head_linear": lambda ops, x, y: ops.head_linear(x, stack),
    }


def routing_weights(backend, logits, routing):
    """Each row's weight for each expert. Expert `i` returns the `i`th unit vector, as its bias."""
    count = logits.shape[1]
    stacks = (
        backend.stack([torch.zeros(2, count)] * count),
        backend.stack([torch.zeros(count, 1)] * count, torch.eye(count)),
    )

    names = [name for name in ("bias", "scales") if getattr(routing, name) is not None]
    routing = routing._replace(**{name: backend.constant(getattr(routing, name)) for name in names})

    def forward(ops, x):
        zeros, logits = ops.split(x, count, count)
        return ops.experts(zeros, logits, *stacks, routing)

    return run(backend, plain(forward), torch.cat([torch.zeros_like(logits), logits], dim=1))


HALF, E4M3, E8M0 = torch.float16, torch.float8_e4m3fn, torch.float8_e8m0fnu
# The format, its number of codes, its group, and the type of each tensor of scales.
LAYOUTS = {
    "Q2_K": (
        *("int2", 4, 16),
        {"scales": torch.uint8, "mins": torch.uint8, "super_scales": HALF, "super_mins": HALF},
    ),
    "Q3_K": ("int3", 8, 16, {"scales": torch.int8, "super_scales": HALF}),
    "IQ2_XS": ("iq2_xs", 512, 16, {"scales": torch.uint8, "super_scales": HALF}),
    "IQ2_S": ("iq2_s", 8, 32, {"scales": torch.uint8, "super_scales": HALF}),  # in pairs
    "IQ3_XXS": ("iq3_xxs", 256, 32, {"scales": torch.uint8, "super_scales": HALF}),
    "IQ3_S": ("iq3_s", 16, 32, {"scales": torch.uint8, "super_scales": HALF}),
    "Q4_0": ("int4", 16, 32, {"scales": HALF}),
    "Q5_1": ("int5", 32, 32, {"scales": HALF, "mins": HALF}),
    "Q4_K": (
        *("int4", 16, 32),
        {"scales": torch.uint8, "mins": torch.uint8, "super_scales": HALF, "super_mins": HALF},
    ),
    "Q6_K": ("int6", 64, 16, {"scales": torch.int8, "super_scales": HALF}),
    "int8": ("int8", 256, 32, {"scales": torch.bfloat16}),
    "IQ4_XS": ("iq4", 16, 32, {"scales": torch.int8, "super_scales": HALF}),
    "MXFP4": ("fp4", 16, 32, {"scales": E8M0}),
    "NVFP4": ("nvfp4", 16, 16, {"scales": E4M3, "super_scales": torch.float32}),
    "FP8": ("fp8", 256, 128, {"scales": torch.float32}),
}


def weight_of(layout, outputs, inputs, code=None):
    (format, count, group, types), random = LAYOUTS[layout], torch.Generator().manual_seed(0)
    codes = torch.randint(count, (outputs, inputs), generator=random)
    codes = codes.masked_fill(codes & 0x7F == 0x7F, 0) if format == "fp8" else codes  # NaN
    codes = codes if code is None else codes.fill_(code % count)

    def scales(name, dtype):
        shape = outputs, -(-(inputs + -inputs % 32) // (256 if "super" in name else group))
        values = torch.rand(shape, generator=random)
        if dtype.is_floating_point:
            return (values**3 + 1e-3).to(dtype)  # some are subnormal in FP8
        return (values * 255 + torch.iinfo(dtype).min).to(dtype)

    tensors = {name: scales(name, dtype) for name, dtype in types.items()}
    if not (width := GRID_WIDTHS.get(format)):
        return Quantized.from_codes(format, codes.byte(), **tensors)
    levels = torch.tensor([[1, -1], [9, -7], [25, -25], [43, -43], [62, -62]])
    grid = levels[torch.randint(5, (count, width), generator=random)]
    grid[-1], codes = levels[-1], torch.nn.functional.pad(codes, (0, -inputs % 32)).int()
    signs = (codes % 3 == 1).byte()
    weight = Quantized.from_grid(format, grid, codes[:, ::width], signs, **tensors)
    return weight.columns(slice(inputs))
