"""Chooses the back end, device and dtype for this machine."""

import logging

import torch

from tercet_kernels.cpu.loading import cpu_backend, cpu_variants, why_missing
from tercet_kernels.interface import Backend, BackendError
from tercet_kernels.reference.backend import ReferenceBackend

logger = logging.getLogger(__name__)

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def choose_backend(
    name: str, device_name: str, dtype_name: str, stored_dtype: str | None, threads: int
) -> Backend:
    """Each of the three names may be "auto". `stored_dtype` is that of the checkpoint."""
    wants_cpu = name.partition("-")[0] == "cpu"
    if not wants_cpu and name not in ("auto", "reference"):
        names = ", ".join(["auto", "reference", "cpu", *cpu_variants()])
        raise BackendError(f"there is no back end {name!r}; choose from {names}")
    if dtype_name not in ("auto", *_DTYPES):
        raise BackendError(
            f"there is no dtype {dtype_name!r}; choose from auto, {', '.join(_DTYPES)}"
        )
    device = _device("cpu" if wants_cpu and device_name == "auto" else device_name)
    fits_cpu = device.type == "cpu" and dtype_name in ("auto", "bfloat16")
    if wants_cpu and not fits_cpu:
        raise BackendError(
            "the cpu back end computes in bfloat16 on the CPU; use reference instead"
        )

    torch.set_num_threads(threads)
    if wants_cpu or (name == "auto" and fits_cpu and cpu_variants()):
        return cpu_backend(name if "-" in name else None, threads)
    if name == "auto" and fits_cpu:
        logger.warning("running on the slow path, the reference back end: %s", why_missing())
    return ReferenceBackend(device, _DTYPES.get(dtype_name) or _default_dtype(device, stored_dtype))


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (index or "0").isdecimal()):
        raise BackendError(f"there is no device {name!r}; choose from auto, cpu, cuda, cuda:N")
    if kind == "cuda" and int(index or 0) >= (count := torch.cuda.device_count()):
        raise BackendError(f"the device {name} is not available: PyTorch sees {count} GPUs")
    return torch.device(name)


def _default_dtype(device: torch.device, stored_dtype: str | None) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32 if stored_dtype == "float32" else torch.bfloat16
    has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if has_bfloat16 and stored_dtype != "float16" else torch.float16
