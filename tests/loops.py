"""The GPU's way of doing steps, with the cpu backend's arithmetic, so that replies are exact."""

from tercet_kernels.caches import BLOCK_SIZE
from tercet_kernels.gpu import programs
from tercet_kernels.gpu.padding import NULL_BLOCKS, Buffers
from tercet_kernels.interface import Batch, Span

LOOPS = ["plain", "overlapped", "overlapped and padded"]


def use_loop(name, monkeypatch):
    from tercet_kernels.cpu.backend import CpuBackend  # `make gpu-check` may lack the extension

    monkeypatch.setattr(CpuBackend, "asynchronous", "overlapped" in name)
    if "padded" not in name:
        return
    caches, record = CpuBackend.caches, CpuBackend.record

    def padded_record(backend, forward, capacity):
        program = record(backend, forward, capacity._replace(spans=capacity.rows))

        def step(inputs):
            return program(read_back(inputs))[inputs.columns.sampled_rows.tolist()]

        buffers = Buffers(capacity, backend.device, backend.dtype)
        return programs.GraphProgram(step, buffers, backend.device)

    # With no CUDA, a replay is a call with the very inputs that were captured.
    monkeypatch.setattr(programs, "Capture", lambda device: lambda run: run)
    monkeypatch.setattr(CpuBackend, "record", padded_record)
    monkeypatch.setattr(
        CpuBackend,
        "caches",
        lambda backend, layout, blocks: caches(backend, layout, NULL_BLOCKS + blocks),
    )


def read_back(inputs):
    """The batch that the fixed buffers describe, and nothing else does, padding included."""
    columns = inputs.columns
    spans, places = [], []
    for first_row, start, length, at in zip(
        *(
            c.tolist()
            for c in (columns.first_rows, columns.starts, columns.lengths, columns.table_starts)
        ),
        strict=True,
    ):
        if length:
            assert first_row == len(places)
            table = columns.tables[at : at + -(-(start + length) // BLOCK_SIZE)].tolist()
            spans.append(Span(start, length, [table], length))
            places += [(p, table[p // BLOCK_SIZE]) for p in range(start, start + length)]
    assert not inputs.bucket.decode or len(spans) == len(places)
    rows = list(zip(columns.positions.tolist(), columns.blocks.tolist(), strict=True))
    assert rows[: len(places)] == places
    # Rows of padding really do write, so they would spoil any real block that they named.
    spans += [Span(position, 1, [[block]], 1) for position, block in rows[len(places) :]]
    token_ids, adapters = inputs.token_ids().tolist(), (columns.adapters - 1).tolist()
    return Batch(token_ids, spans, inputs.buffers._embeddings, adapters=adapters)
