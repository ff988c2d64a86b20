"""Runs single operations on any backend, to compare it with the reference."""

import random

import numpy as np
import pytest
import torch

from tercet_kernels.caches import BLOCK_SIZE, KVSpec
from tercet_kernels.interface import Batch, Capacity, RopeTable, Routing, SamplingRow, Span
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
    program = backend.record(lambda ops: forward(ops, ops.embed(table)), capacity)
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
            uniform=pick.random(),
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
