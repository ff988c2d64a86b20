"""Chooses the backend that a model's weights go to, and the defaults that follow from it."""

import torch

from tercet_engine.loading.machine import available_cores
from tercet_engine.loading.spec import Placement
from tercet_engine.models.sources import AnyCheckpoint
from tercet_engine.types.errors import LoadError
from tercet_engine.types.options import EngineOptions
from tercet_kernels.interface import Backend, BackendError
from tercet_kernels.selection import choose_backend


def choose_max_running(options: EngineOptions, backend: Backend) -> int:
    return options.max_running or (64 if backend.device.type == "cpu" else 256)


def for_transformers(options: EngineOptions, default_dtype: str) -> EngineOptions:
    """transformers' modules run only on the reference backend."""
    dtype = default_dtype if options.dtype == "auto" else options.dtype
    device = "cpu" if options.backend.startswith("cpu") else options.device
    return options.model_copy(update={"backend": "reference", "dtype": dtype, "device": device})


def wants_gpu(options: EngineOptions) -> bool:
    if options.device == "auto":
        return not options.backend.startswith("cpu") and torch.cuda.is_available()
    return options.device.partition(":")[0] == "cuda"


def open_backend(checkpoint: AnyCheckpoint, options: EngineOptions, where: Placement) -> Backend:
    first = (device := options.device).partition(":")[2]
    if wants_gpu(options) and (first or "0").isdecimal():
        device = f"cuda:{int(first or 0) + where.gpu}"
    stored_dtype = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    threads = options.threads or max(available_cores() // where.local_ranks, 1)
    try:
        return choose_backend(
            *(options.backend, device, options.dtype, stored_dtype, threads),
            exact=options.exact,
            fp8_kv=options.kv_cache_dtype == "fp8",
        )
    except BackendError as error:
        raise LoadError(str(error)) from error
