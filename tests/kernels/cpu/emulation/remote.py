"""Runs the cpu backend's C++ in another process, driver.cpp, which may be for another processor.

The backend packs, records and replays as ever, but with stand-ins for the extension's classes.
"""

import math
import os
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from enum import Enum
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from tercet_kernels.cpu import _native, backend, caches, recorder
from tercet_kernels.cpu.packing import PackedMatrix

HERE = Path(__file__).parent
SOURCES = HERE.parents[3] / "kernels/tercet_kernels/cpu/src"


def build_driver(folder, compiler, kernels, flags):
    """`kernels` has the arguments that compile each variant, and `flags` are for all the rest."""
    paths = sorted(SOURCES.glob("*.cpp"))
    shared = [path for path in paths if path.stem not in ("module", "variant", "amx")]
    # As one file, they parse the standard headers only once.
    whole = folder / "whole.cpp"
    whole.write_text("".join(f'#include "{path}"\n' for path in [*shared, HERE / "driver.cpp"]))
    # A release is built with -O3, which takes several times as long.
    level = os.environ.get("TEST_OPTIMIZATION", "-O1")
    units = [[level, "-ffp-contract=off", *each] for each in kernels] + [[whole, *flags]]
    objects = [folder / f"{index}.o" for index in range(len(units))]

    def run(*arguments):
        command = [*compiler, "-std=c++17", "-pthread", f"-I{SOURCES}", *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda unit, output: run(*unit, "-c", "-o", output), units, objects))
    run(*objects, "-static", "-o", folder / "driver")
    return folder / "driver"


@contextmanager
def running_in(command):
    """Inside the block, each `CpuBackend` that is made computes in a process of this command."""
    with ExitStack() as processes, pytest.MonkeyPatch.context() as patch:

        def start(variant, threads):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = subprocess.Popen([*command, variant, str(threads)], **pipes)
            return Processor(processes.enter_context(process))

        stand_ins = {"Processor": start, "Program": Program, "Rows": rows_of, "Cache": Cache}
        stand_ins |= {"State": state_of, "Activation": fields, "Routing": fields}
        for module in backend, caches, recorder:
            patch.setattr(module, "_native", SimpleNamespace(**vars(_native) | stand_ins))
        yield


# A tuple stands for a struct, whose fields driver.cpp reads in order, and a list for a vector.
def fields(*values):
    return values


class Pointer(NamedTuple):
    array: np.ndarray | None
    offset: int = 0


class Rows(NamedTuple):
    data: Pointer
    capacity: int
    width: int
    stride: int
    sampled: bool

    def columns(self, first, width):
        return self._replace(
            data=Pointer(self.data.array, self.data.offset + 4 * first), width=width
        )


def rows_of(array=None, sampled=False):
    capacity, width = (0, 0) if array is None else array.shape
    return Rows(Pointer(array), capacity, width, width, sampled)


class Cache:
    def __init__(self, pool, place, kind, kv_heads, head_dim, group_size, int8, value_dim):
        (group, page, offset), (_, blocks, page_bytes) = place, pool.shape
        self.kv_heads, self.head_dim, self.value_dim = shape = kv_heads, head_dim, value_dim
        data = Pointer(pool, page * blocks * page_bytes + offset)
        self.fields = data, page_bytes // 4, blocks, group, kind, *shape, group_size, int8


def state_of(pool, *place):
    return Pointer(pool), *pool.shape, *place


def matrix_fields(matrix):
    def pointer(tensor):
        return Pointer(None if tensor is None else tensor.view(torch.uint8).numpy())

    def scale_type(tensor):
        return 0 if tensor is None else _native.ScaleType[str(tensor.dtype).removeprefix("torch.")]

    words, bias, codebooks, *scales = matrix.tensors
    shape = matrix.inputs, matrix.outputs, _native.Format[matrix.format]
    typed = ((pointer(each), scale_type(each)) for each in scales)
    return pointer(words), pointer(bias), *shape, *typed, pointer(codebooks)


def flatten(value, arrays):
    """Yields the numbers that stand for `value`, and adds what it points into to `arrays`."""
    match value:
        case int() | float():
            yield value
        case Pointer(None):
            yield -1
        case Pointer(array, offset):
            key = array.ctypes.data, array.nbytes
            arrays.setdefault(key, array.reshape(-1).view(np.uint8))
            yield from (list(arrays).index(key), offset)
        case Enum():
            yield value.value
        case str():
            yield from (len(value), *value.encode())
        case PackedMatrix():
            yield from flatten(matrix_fields(value), arrays)
        case Cache():
            yield from flatten(value.fields, arrays)
        case list() | tuple():
            yield from [len(value)] if isinstance(value, list) else []
            for each in value:
                yield from flatten(each, arrays)
        case _:
            raise TypeError(f"the driver takes no {type(value)}")


class Processor:
    def __init__(self, process):
        self._process = process
        self.compress = _native.Processor("portable", 1).compress  # it is the same everywhere

    def call(self, *request):
        arrays = {}
        numbers = np.array(list(flatten(request, arrays)), np.float64)
        parts = [struct.pack("Q", len(arrays))]
        for array in arrays.values():
            parts += [struct.pack("Q", len(array)), array]
        self._process.stdin.write(b"".join([*parts, struct.pack("Q", len(numbers)), numbers]))
        self._process.stdin.flush()
        for array in arrays.values():
            array[:] = self._receive(len(array), np.uint8)
        return self._receive(int(self._receive(1, np.uint64)[0]), np.float64).tolist()

    def sample(self, logits, rows):
        def row_fields(row):
            return (
                *(row.seed, row.temperature, row.top_k, row.top_p, row.min_p),
                *(row.repetition_penalty, row.presence_penalty, row.frequency_penalty),
                *(list(row.prompt), list(row.output), list(row.bias.items())),
                [] if row.mask is None else row.mask.view(np.uint32).tolist(),
                [] if row.logprobs is None else [row.logprobs],
            )

        numbers = iter(self.call("sample", rows_of(logits), list(map(row_fields, rows))))
        samples = []
        for token in numbers:
            logprob, count = next(numbers), int(next(numbers))
            top = [(int(next(numbers)), next(numbers)) for _ in range(count)]
            found = int(token), None if math.isnan(logprob) else logprob, top
            samples.append(None if token < 0 else found)
        return samples

    def _receive(self, count, dtype):
        data = self._process.stdout.read(size := count * np.dtype(dtype).itemsize)
        assert len(data) == size, f"the driver ended with status {self._process.wait()}"
        return np.frombuffer(data, dtype)


class Program:
    def __init__(self, processor, *capacity):
        self._processor, self._capacity, self._operations = processor, capacity, []

    def __getattr__(self, name):
        return lambda *arguments: self._operations.append((name, *arguments))

    def run(self, token_ids, spans, embeddings, adapters, rope_positions, visible_ends, top):
        assert not rope_positions, "the driver takes no rope_positions"
        spans = [
            (start, length, [*map(list, tables)], samples, [*state], [(n, [*b]) for n, b in saves])
            for start, length, tables, samples, state, saves in spans
        ]
        batch = list(token_ids), spans, rows_of(embeddings), list(adapters), list(visible_ends), top
        return int(self._processor.call("run", self._capacity, self._operations, batch)[0])
