"""Runs whole sequences through operations that have caches, step by step as the engine would."""

import random
from itertools import count, cycle

import torch

from tercet_kernels.caches import BLOCK_SIZE, IndexSpec, KVSpec, LatentSpec, StateSpec
from tercet_kernels.interface import Batch, Capacity, Span
from tests.kernels.cases import noise, rope_table


class Sequences:
    """`build(backend, caches)` makes a forward function, whose input rows are `width` wide."""

    def __init__(self, specs, build, width, lengths):
        self.specs, self.build, self.width = specs, build, width
        self.inputs = [noise(length, width, seed=seed) for seed, length in enumerate(lengths)]
        self.images = []  # in every sequence, ranges of positions that see each other

    def run(self, backend, chunks, *, fill=0xFF, samples=None, drafts=0):
        """The sequences' results, in a pool that starts with each byte `fill`, which makes NaN.

        The steps take turns through `chunks`, and through `samples` if only those rows come out.
        Each span ends in `drafts` rows that are then rejected.
        """
        layout = backend.cache_layout(self.specs)
        longest = max(map(len, self.inputs)) + drafts
        table_size = -(-longest // BLOCK_SIZE)
        blocks = len(self.inputs) * (len(layout.windows) * table_size + 3 * layout.state_blocks)
        free = iter(random.Random(0).sample(range(blocks), blocks))

        def take(lists, size):
            return [[next(free) for _ in range(size)] for _ in range(lists)]

        tables = [take(len(layout.windows), table_size) for _ in self.inputs]
        slots = [take(3, layout.state_blocks) for _ in self.inputs]
        caches = backend.caches(layout, blocks)
        for plane in caches.planes:
            plane.fill_(fill)
        forward = self.build(backend, caches)
        most_rows = sum(len(rows) + drafts for rows in self.inputs)
        program = backend.record(
            lambda ops: forward(ops, ops.input_features(0, self.width)),
            Capacity(most_rows, most_rows, longest),
        )

        outputs = [[] for _ in self.inputs]
        start, sample_counts = 0, cycle(samples or [0])
        for step, chunk in zip(count(), cycle(chunks)):
            parts = {i: x[start:][:chunk] for i, x in enumerate(self.inputs) if start < len(x)}
            if not parts:
                break
            spans = []
            for i, part in parts.items():
                held = map(_held, tables[i], layout.windows, cycle([start]))
                state = slots[i][step % 2] if step else ()
                saves = [(len(part), slots[i][1 - step % 2])]
                saves += [(len(part) + drafts, slots[i][2])] if drafts else []
                length = len(part) + drafts
                spans.append(Span(start, length, [*held], next(sample_counts), state, saves))
            rejected = torch.full((drafts, self.width), 9.0)
            rows = torch.cat([each for part in parts.values() for each in (part, rejected)])
            ends = [self._visible_end(start + row) for s in spans for row in range(s.length)]
            result = program(Batch(range(-1, -1 - len(rows), -1), spans, rows, visible_ends=ends))
            counts = [span.samples if samples else span.length for span in spans]
            for i, its_rows in zip(parts, result[: sum(counts)].split(counts), strict=True):
                outputs[i].append(
                    its_rows[: len(its_rows) - drafts].to("cpu", torch.float32, copy=True)
                )
            start += chunk
        return torch.cat([rows for output in outputs for rows in output])

    def _visible_end(self, position):
        return next((image.stop for image in self.images if position in image), position + 1)


def _held(table, window, start):
    """The table without the blocks that are behind the window."""
    behind = 0 if window is None else max(0, start + 1 - window) // BLOCK_SIZE
    return [-1] * behind + table[behind:]


def kv(heads, kv_heads, head_dim, lengths, window=None, sinks=False, sampled=False, **options):
    def build(backend, caches):
        table = rope_table(backend, 0.7 ** torch.arange(head_dim // 2))
        logits = backend.constant(noise(heads, seed=5) * 3) if sinks else None

        def forward(ops, x):
            queries = ops.rope_and_store(x, ops.rotations(table), caches[-1])
            queries = ops.sampled_rows(queries) if sampled else queries
            return ops.attention(
                queries, caches[-1], head_dim**-0.5, window, sinks=logits, **options
            )

        return forward

    # With a window, the layer under test is in the second cache group.
    specs = [KVSpec(kv_heads, head_dim), KVSpec(kv_heads, head_dim, window)]
    return Sequences(specs, build, (heads + 2 * kv_heads) * head_dim, lengths)


def latent(heads, head_dim, value_dim, lengths):
    def build(backend, caches):
        def forward(ops, x):
            queries, keys = ops.split(x, heads * head_dim, head_dim)
            ops.store(keys, caches[0])
            return ops.attention(queries, caches[0], head_dim**-0.5)

        return forward

    return Sequences([LatentSpec(head_dim, value_dim)], build, (heads + 1) * head_dim, lengths)


def sparse(size, count, lengths, sampled=False):
    def build(backend, caches):
        table = rope_table(backend, torch.zeros(8))

        def forward(ops, x):
            qkv, index_queries, index_keys = ops.split(x, 8 * 16, 3 * 6, 6)
            queries = ops.rope_and_store(qkv, ops.rotations(table), caches[0])
            ops.store(index_keys, caches[1])
            if sampled:
                queries, index_queries = map(ops.sampled_rows, (queries, index_queries))
            groups = ops.top_groups(index_queries, caches[1], count)
            return ops.attention(queries, caches[0], 0.25, groups=(groups, size))

        return forward

    case = Sequences([KVSpec(2, 16), IndexSpec(6, size)], build, 8 * 16 + 4 * 6, lengths)
    for rows in case.inputs:
        rows[:, 8 * 16 :].round_()  # so that the scores are exact, and many of them tie
    return case


# These make pages of a few KB, and a state that starts inside one.
HYBRID = [KVSpec(3, 16), KVSpec(3, 16), StateSpec(50)]


def convolution(weights, dilation=1, biased=False, others=HYBRID):
    taps, width = weights.shape

    def build(backend, caches):
        constant = backend.constant(weights)
        bias = backend.constant(noise(width, seed=8)) if biased else None
        return lambda ops, x: ops.causal_conv(
            ops.split(x, 1, width)[1], constant, caches[-1], bias, dilation
        )

    state = StateSpec((taps - 1) * dilation * width)
    return Sequences([*others, state], build, 1 + width, [1, 40, 7])


def delta_rule(key_heads, heads, key_dim, value_dim, others=HYBRID):
    widths = key_heads * key_dim, key_heads * key_dim, heads * value_dim, 2 * heads

    def build(backend, caches):
        decay = backend.constant(torch.stack([noise(heads).exp() / 4, noise(heads, seed=1)]))
        return lambda ops, x: ops.gated_delta_rule(
            *ops.split(x, *widths), decay, caches[-1], key_heads
        )

    state = StateSpec(heads * key_dim * value_dim)
    return Sequences([*others, state], build, sum(widths), [1, 40, 7])


def scan(groups, heads, state_size, head_dim):
    widths = groups * state_size, groups * state_size, heads * head_dim, heads

    def build(backend, caches):
        rows = noise(heads).exp() / 4, noise(heads, seed=1), noise(heads, seed=2)
        constants = backend.constant(torch.stack(rows))
        return lambda ops, x: ops.selective_scan(
            *ops.split(x, *widths), constants, caches[-1], groups
        )

    state = StateSpec(heads * state_size * head_dim)
    return Sequences([*HYBRID, state], build, sum(widths), [1, 40, 7])
