"""Chooses the backend that a model's weights go to, and the defaults that follow from it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.loading.machine import available_cores, physical_cores
from tercet_engine.loading.spec import Placement
from tercet_engine.types.errors import LoadError
from tercet_engine.types.options import EngineOptions
from tercet_kernels.cpu.loading import cpu_variants
from tercet_kernels.cpu.topology import Core
from tercet_kernels.cpu.variants import compresses
from tercet_kernels.interface import Backend, BackendError
from tercet_kernels.selection import choose_backend

if TYPE_CHECKING:
    from tercet_kernels.cpu.backend import CpuBackend

_MIN_PINNED_THREADS = 4  # with fewer, a worker had better move out of the event loop's way
# Their activations pass float16's range, whatever their weights are stored in.
_OVERFLOWS_FLOAT16 = r"gemma[2-9].*|glm4.*|plamo2"
_AMPERE = (8, 0)  # the first GPUs with bfloat16


def choose_max_running(options: EngineOptions, backend: Backend) -> int:
    return options.max_running or (64 if backend.device.type == "cpu" else 256)


def choose_threads(options: EngineOptions, where: Placement) -> int:
    return options.threads or max(available_cores() // where.local_ranks, 1)


def speculates(options: EngineOptions, backend: Backend) -> bool:
    """By default, only where a reply does not depend on the rows beside it."""
    if options.speculate == "auto" and not options.draft_model:
        return backend.name.startswith("cpu") or (backend.name == "triton" and options.exact)
    return options.speculate != "off" or bool(options.draft_model)


def for_transformers(options: EngineOptions, default_dtype: str) -> EngineOptions:
    """transformers' modules run only on the reference backend."""
    dtype = default_dtype if options.dtype == "auto" else options.dtype
    device = "cpu" if options.backend.startswith("cpu") else options.device
    return options.model_copy(update={"backend": "reference", "dtype": dtype, "device": device})


def wants_gpu(options: EngineOptions) -> bool:
    if options.device == "auto":
        return not options.backend.startswith("cpu") and torch.cuda.is_available()
    return options.device.partition(":")[0] == "cuda"


def will_compress(options: EngineOptions) -> bool:
    """`Backend.compresses`, for our own decoder, with no backend opened."""
    if wants_gpu(options) or options.dtype not in ("auto", "bfloat16"):
        return False
    is_default = options.backend in ("auto", "cpu")
    return any(map(compresses, cpu_variants()[:1] if is_default else [options.backend]))


def open_backend(checkpoint: AnyCheckpoint, options: EngineOptions, where: Placement) -> Backend:
    first = (device := options.device).partition(":")[2]
    if wants_gpu(options) and (first or "0").isdecimal():
        device = f"cuda:{int(first or 0) + where.gpu}"
    config, threads = checkpoint.config, choose_threads(options, where)
    dtype, stored_dtype = options.dtype, config.get("dtype") or config.get("torch_dtype")
    if dtype == "auto" and _overflows_float16(config):
        dtype = _wide_dtype(device) or dtype
    try:
        backend = choose_backend(
            *(options.backend, device, dtype, stored_dtype, threads),
            exact=options.exact,
            kv_dtype=options.kv_cache_dtype,
        )
    except BackendError as error:
        raise LoadError(str(error)) from error
    if backend.name.startswith("cpu") and (cores := own_cores(threads, where)):
        cast("CpuBackend", backend).pin(cores)
    return backend


def _overflows_float16(config: Mapping[str, Any]) -> bool:
    kinds = config.get("model_type"), (config.get("text_config") or {}).get("model_type")
    return any(re.fullmatch(_OVERFLOWS_FLOAT16, str(kind)) for kind in kinds)


def _wide_dtype(device: str) -> str | None:
    """One with float32's range. None unless it is a GPU, as no CPU defaults to float16."""
    if device not in [f"cuda:{index}" for index in range(torch.cuda.device_count())]:
        return None
    return "bfloat16" if torch.cuda.get_device_capability(device) >= _AMPERE else "float32"


def own_cores(threads: int, where: Placement, root: Path = Path("/")) -> list[Core]:
    """The cores to pin a rank's threads to. There are none unless the engine takes every core:
    servers that each take a few would all choose the same ones."""
    cores = physical_cores(root)
    if threads < _MIN_PINNED_THREADS or threads * where.local_ranks != len(cores):
        return []
    return cores[where.local_rank * threads :][:threads]
