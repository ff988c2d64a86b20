"""Runs whole sequences through operations that have caches, step by step as the engine would."""

import random
from itertools import count, cycle

import torch

from tercet_kernels.caches import BLOCK_SIZE
from tercet_kernels.cpu import caches as cpu_caches
from tercet_kernels.interface import Batch, Capacity, Span
from tercet_kernels.reference import caches as reference_caches
from tests.kernels.cases import noise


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
        pool = torch.full((layout.pages, blocks, layout.page_bytes), fill, dtype=torch.uint8)
        if backend.name == "reference":
            caches = reference_caches.views(pool, layout, backend.dtype)
        else:
            caches = cpu_caches.views(pool, layout)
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
            for i, its_rows in zip(parts, result.split(counts), strict=True):
                outputs[i].append(its_rows[: len(its_rows) - drafts].clone())
            start += chunk
        return torch.cat([rows for output in outputs for rows in output])

    def _visible_end(self, position):
        return next((image.stop for image in self.images if position in image), position + 1)


def _held(table, window, start):
    """The table without the blocks that are behind the window."""
    behind = 0 if window is None else max(0, start + 1 - window) // BLOCK_SIZE
    return [-1] * behind + table[behind:]
