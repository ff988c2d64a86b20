"""A roofline estimate: a workload's bfloat16 speed at this machine's peak bandwidth and FLOP/s.

Prefill and decode are counted as separate steps. A server could do somewhat better by mixing them.
"""

import ctypes
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path

from bench.workloads import Workload
from tercet_engine.loading.machine import available_cores
from tercet_engine.models.architecture import Architecture
from tercet_kernels.cpu.memory import reserve

_READ_BYTES = 2**30  # far more than any processor's cache
# (streams, prefetch distance). The fastest pattern depends on the processor.
_READ_PATTERNS = [(1, 4096), (2, 2048), (4, 512), (8, 512)]
_BFLOAT16_BYTES = 2


@dataclass(frozen=True)
class Limit:
    bytes_a_second: float
    operations_a_second: float

    @classmethod
    def median(cls, limits: Sequence["Limit"]) -> "Limit":
        return cls(*map(statistics.median, zip(*map(astuple, limits), strict=True)))

    def speed(self, load: Workload, model: Architecture) -> float | None:
        """Tokens per second, if all prompts are prefilled in one step and then decode together.

        None for a workload with disconnects, or for the greedy one, where speculation can beat it.
        """
        if load.leavers or load.sampling["temperature"] == 0:
            return None
        seconds, known = self._step(model, 1, 0, load.preamble, 0), load.preamble
        for _ in range(load.requests_each):
            for rows in [load.tokens_in, *[1] * (load.tokens_out - 1)]:
                seconds += self._step(model, load.clients, known, rows, load.preamble)
                known += rows
            known = known if load.preamble else 0
        each = load.tokens_in if load.tokens_out == 1 else load.tokens_out
        return load.clients * load.requests_each * each / seconds

    def _step(
        self, model: Architecture, sequences: int, known: int, rows: int, shared: int
    ) -> float:
        """The longer of two times: reading the weights and KV cache once, and the matmuls."""
        if not rows:
            return 0
        head = model.vocabulary * model.hidden
        layers = model.layer_parameters
        attention = 2 * model.layers * model.heads * model.head_dim * (known + rows / 2)
        # In the last layer, every prompt token but the last needs only its keys and values.
        operations = (
            2 * sequences * ((rows - (rows - 1) / model.layers) * (layers + attention) + head)
        )
        cached = shared + sequences * (known - shared)
        values = layers + head + cached * 2 * model.layers * model.kv_heads * model.head_dim
        return max(
            values * _BFLOAT16_BYTES / self.bytes_a_second, operations / self.operations_a_second
        )


class Gauge:
    """Compiles `limit.c` for this processor, and runs it on every core."""

    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_suffix(".c"), f"{folder}/limit.so"
            flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
            subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
            self._loops = ctypes.CDLL(library)
        self._loops.read_memory.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 3]
        self._loops.multiply.argtypes = [ctypes.c_size_t, ctypes.c_float]
        self._loops.multiply.restype = ctypes.c_double
        self._cores = available_cores()
        self._memory = reserve(_READ_BYTES).fill_(1)

    def measure(self) -> Limit:
        memory = self._memory
        share = _READ_BYTES // self._cores // 4096 * 4096

        def read(streams: int, prefetch: int) -> Callable[[int], float]:
            def part(core: int) -> float:
                self._loops.read_memory(memory.data_ptr() + core * share, share, streams, prefetch)
                return share

            return part

        return Limit(
            max(self._best_rate(read(*pattern)) for pattern in _READ_PATTERNS),
            self._best_rate(lambda _: self._loops.multiply(20_000_000, 0.5)),
        )

    def _best_rate(self, work: Callable[[int], float]) -> float:
        rates = []
        with ThreadPoolExecutor(self._cores) as pool:
            for _ in range(3):
                began = time.perf_counter()
                done = sum(pool.map(work, range(self._cores)))
                rates.append(done / (time.perf_counter() - began))
        return max(rates)
