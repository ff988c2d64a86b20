"""The triton backend: its weights, its caches, and the recording of its steps."""

import os
from collections.abc import Iterable, Sequence

import torch
import triton
from torch import Tensor

from tercet_kernels.caches import CacheLayout, CacheSpec, PagedSpec, lay_out
from tercet_kernels.capture import RunOnHost
from tercet_kernels.gpu.caches import block_shape, stored_dtype, views
from tercet_kernels.gpu.operations import TritonOperations
from tercet_kernels.gpu.padding import Buffers, Inputs
from tercet_kernels.gpu.programs import GraphProgram, eager_program, use_device
from tercet_kernels.gpu.sampling import Sampler
from tercet_kernels.gpu.tiles import Target, read_tuned
from tercet_kernels.gpu.weights import Matrix, upload
from tercet_kernels.interface import (
    BackendError,
    Caches,
    Capacity,
    Forward,
    Program,
    Samples,
    SamplingRow,
    Weight,
)
from tercet_kernels.quantized import joined
from tercet_kernels.reference.backend import TorchTensors

_MAX_VALUE_DIM = 512
_INTERPRETER = Target(capability=80, sm_count=2, shared_bytes=163 * 1024)


class TritonBackend(TorchTensors):
    """On a CUDA device or, in Triton's interpreter, on the CPU."""

    name = "triton"
    asynchronous = True

    def __init__(
        self, device: torch.device, dtype: torch.dtype, *, exact: bool = False, fp8_kv: bool = False
    ) -> None:
        super().__init__(device, dtype)
        # Triton warns if this is unset.
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
        self.graphs = device.type == "cuda"
        self.target = (_target(device) if self.graphs else _INTERPRETER)._replace(exact=exact)
        self.fp8_kv = fp8_kv
        self._sampler = Sampler(device)
        self._layout = self.cache_layout([])

    def matrix(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return upload(self.copied(weight), self.copied_bias(bias), 1, self.device)

    def matrix_from_chunks(self, chunks: Iterable[Weight], outputs: int) -> Matrix:
        return upload(joined([*map(self.copied, chunks)]), None, 1, self.device)

    def stack(self, weights: Iterable[Weight], biases: Tensor | None = None) -> Matrix:
        copies = [*map(self.copied, weights)]
        return upload(joined(copies), self.copied_bias(biases), len(copies), self.device)

    def cache_layout(self, specs: Sequence[CacheSpec]) -> CacheLayout:
        return lay_out(specs, self._block_bytes)

    def caches(self, layout: CacheLayout, blocks: int) -> Caches:
        """The next recording gets block tables for this layout."""
        self._layout, size = layout, (layout.pages, blocks, layout.page_bytes)
        pool = torch.empty(size, device=self.device, dtype=torch.uint8)
        return Caches(views(pool, layout, self.dtype, fp8=self.fp8_kv), pool)

    def record(self, forward: Forward, capacity: Capacity) -> Program:
        target, device = self.target, self.device

        def step(inputs: Inputs, run_on_host: RunOnHost) -> Tensor:
            use_device(device)
            output: Tensor = forward(TritonOperations(inputs, target, run_on_host))
            return output

        buffers = Buffers(capacity, self._layout, device, self.dtype)
        return GraphProgram(step, buffers, device) if self.graphs else eager_program(step, buffers)

    def sample(self, logits: Tensor, sampling_rows: Sequence[SamplingRow]) -> Samples:
        use_device(self.device)
        return self._sampler.sample(logits, sampling_rows)

    def _block_bytes(self, spec: PagedSpec) -> int:
        if getattr(spec, "value_dim", spec.head_dim) > _MAX_VALUE_DIM:
            raise BackendError(
                f"the triton backend takes heads of up to {_MAX_VALUE_DIM}; use reference instead"
            )
        return block_shape(spec).numel() * stored_dtype(spec, self.dtype, fp8=self.fp8_kv).itemsize


def _target(device: torch.device) -> Target:
    use_device(device)
    found = triton.runtime.driver.active.utils.get_device_properties(device.index)
    major, minor = torch.cuda.get_device_capability(device)
    capability, sizes = 10 * major + minor, (found["multiprocessor_count"], found["max_shared_mem"])
    return Target(capability, *sizes, tuned=read_tuned(capability))
