"""The GPU's way of doing steps, with the cpu backend's arithmetic, so that replies are exact."""

from functools import partial

from tercet_kernels.caches import BLOCK_SIZE
from tercet_kernels.capture import run_at_once
from tercet_kernels.gpu import programs
from tercet_kernels.gpu.padding import Buffers
from tercet_kernels.interface import Batch, Span

LOOPS = ["plain", "overlapped", "overlapped and padded"]


def use_loop(name, monkeypatch):
    from tercet_kernels.cpu.backend import CpuBackend  # `make gpu-check` may lack the extension

    monkeypatch.setattr(CpuBackend, "asynchronous", "overlapped" in name)
    if "padded" not in name:
        return
    caches, record = CpuBackend.caches, CpuBackend.record

    def with_spare_blocks(backend, layout, blocks):
        """The cpu kernels have no padding, so its rows need somewhere to write."""
        backend.pool = layout, blocks
        return caches(backend, layout, blocks + 1)

    def padded_record(backend, forward, capacity):
        program = record(backend, forward, capacity._replace(spans=capacity.rows))

        def step(inputs, run_on_host):
            return program(read_back(inputs, *backend.pool))[inputs.columns.sampled_rows.tolist()]

        buffers = Buffers(capacity, backend.pool[0], backend.device, backend.dtype)
        graphs = programs.GraphProgram(step, buffers, backend.device)
        buffers.is_captured = False  # no operation here asks for the embeddings' buffer
        return graphs

    # With no CUDA, a replay is a call with the very inputs that were captured.
    monkeypatch.setattr(
        programs, "Capture", lambda device: lambda runs: [[partial(r, run_at_once)] for r in runs]
    )
    monkeypatch.setattr(CpuBackend, "record", padded_record)
    monkeypatch.setattr(CpuBackend, "caches", with_spare_blocks)


def read_back(inputs, layout, spare_block):
    """The batch that the fixed buffers describe, and nothing else does, padding included."""
    columns = inputs.columns
    owners, positions, saves = (
        c.tolist() for c in (columns.owners, columns.positions, columns.saves)
    )

    def blocks(at, count):
        return columns.blocks[at : at + count].tolist()

    spans, places = [], []
    by_span = columns.first_rows, columns.starts, columns.lengths, columns.states
    for first, start, length, state, *tables in zip(
        *(c.tolist() for c in (*by_span, *columns.table_starts)), strict=True
    ):
        if length:
            assert first == len(places)
            size, own = layout.state_blocks, enumerate(saves[first : first + length], 1)
            tables = [blocks(at, -(-(start + length) // BLOCK_SIZE)) for at in tables]
            slots = [(done, blocks(at, size)) for done, at in own if at]
            spans.append(
                Span(start, length, tables, length, (state and blocks(state, size)) or (), slots)
            )
            places += [(len(spans), position) for position in range(start, start + length)]
    assert not inputs.bucket.decode or len(spans) == len(places)
    padding = len(owners) - len(places)
    assert [*zip(owners, positions, strict=True)] == places + [(0, 0)] * padding
    spans += [Span(0, 1, [[spare_block]] * len(layout.windows), 1)] * padding
    token_ids, adapters = inputs.token_ids().tolist(), (columns.adapters - 1).tolist()
    embeddings = inputs.buffers._embeddings
    return Batch(token_ids, spans, embeddings if embeddings.numel() else None, adapters=adapters)
