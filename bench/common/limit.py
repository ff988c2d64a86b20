"""A roofline estimate: a workload's bfloat16 speed at this machine's peak bandwidth and FLOP/s.

A step takes the longer of reading its weights and KV cache once, and doing its matmuls. A shared
prefix counts once. Only the chosen experts count, and the keys within a sliding window. It ignores
AMX, and counts 16 bits for a weight, so compression can pass it.

Prefill and decode are counted as separate steps. A server could do somewhat better by mixing them.
"""

import ctypes
import math
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from transformers import AutoConfig, AutoModel

from bench.common.workloads import Workload
from tercet_engine.loading.machine import available_cores
from tercet_kernels.cpu.memory import reserve

_READ_BYTES = 2**30  # far more than any processor's cache
# (streams, prefetch distance). The fastest pattern depends on the processor.
_READ_PATTERNS = [(1, 4096), (2, 2048), (4, 512), (8, 512)]
_BFLOAT16_BYTES = 2
_STATE_BYTES = 4  # recurrent state is float32


class AttentionCost(NamedTuple):
    heads_width: int
    cached_width: int
    """Values that it caches for a token. 0 if it reads an earlier layer's."""
    window: float


@dataclass(frozen=True)
class ModelCost:
    """What a step reads and multiplies, as numbers of values. Norms and biases are left out."""

    layers: int
    head: int
    dense: int
    """The layers' weights that every token uses."""
    experts: int
    active_share: float
    """The fraction of the routed experts that a token uses."""
    attention: Sequence[AttentionCost]
    state: int
    """One sequence's delta rule matrices."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Counted on transformers' text model, which has no tower, MTP layer or packed weights."""
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
        with torch.device("meta"):
            layers = AutoModel.from_config(config).layers
        matrices = {name: p for name, p in layers.named_parameters() if p.ndim > 1}
        experts = [p for name, p in matrices.items() if ".experts." in name]
        routed = sum(p.numel() for p in experts)
        top_k = getattr(config, "num_experts_per_tok", 0) or getattr(config, "top_k_experts", 0)
        deltas = [layer.linear_attn for layer in layers if hasattr(layer, "linear_attn")]
        return cls(
            layers=len(layers),
            head=config.vocab_size * config.hidden_size,
            dense=sum(p.numel() for p in matrices.values()) - routed,
            experts=routed,
            active_share=top_k / len(experts[0]) if experts else 0,
            attention=[
                _attention_cost(layer.self_attn, config)
                for layer in layers
                if hasattr(layer, "self_attn")
            ],
            state=sum(delta.value_dim * delta.head_k_dim for delta in deltas),
        )


def _attention_cost(module: Any, config: Any) -> AttentionCost:
    output = getattr(module, "o_proj", None) or module.out_proj
    if hasattr(module, "kv_a_proj_with_mqa"):  # latent attention
        cached = module.kv_a_proj_with_mqa.out_features
    elif hasattr(module, "qkv_proj"):
        cached = module.qkv_proj.out_features - output.in_features
    else:
        cached = 2 * module.k_proj.out_features if hasattr(module, "k_proj") else 0
    window = getattr(module, "sliding_window", getattr(config, "sliding_window", None))
    return AttentionCost(output.in_features, cached, window or math.inf)


@dataclass(frozen=True)
class Limit:
    bytes_a_second: float
    operations_a_second: float

    @classmethod
    def median(cls, limits: Sequence["Limit"]) -> "Limit":
        return cls(*map(statistics.median, zip(*map(astuple, limits), strict=True)))

    def speed(self, load: Workload, model: ModelCost) -> float | None:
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

    def speeds(self, load: Workload, model: ModelCost) -> list[float | None]:
        """For each of the workload's titles."""
        if not load.by_phase:
            return [self.speed(load, model)]
        decode = self._step(model, 1, load.tokens_in + load.tokens_out // 2, 1, 0)
        return [self.speed(replace(load, tokens_out=1), model), 1 / decode]

    def _step(self, model: ModelCost, sequences: int, known: int, rows: int, shared: int) -> float:
        """The longer of two times: reading the weights and the caches once, and the matmuls."""
        if not rows:
            return 0
        # The delta rule passes over its matrix three times: to predict, to update and to read.
        row = model.dense + model.experts * model.active_share + 3 * model.state
        # An expert is read if any row chooses it. This assumes that rows choose independently.
        chosen = 1 - (1 - model.active_share) ** (sequences * rows)
        values = model.head + model.dense + model.experts * chosen
        for heads_width, cached_width, window in model.attention:
            row += 2 * heads_width * min(known + rows / 2, window)
            own = min(known - shared, window)
            values += cached_width * (min(shared, window - own) + sequences * own)
        # In the last layer, every prompt token but the last needs only its keys and values.
        operations = 2 * sequences * ((rows - (rows - 1) / model.layers) * row + model.head)
        size = values * _BFLOAT16_BYTES + sequences * model.state * _STATE_BYTES
        return max(size / self.bytes_a_second, operations / self.operations_a_second)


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
