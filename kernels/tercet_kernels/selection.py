"""Chooses the backend, device and dtype for this machine."""

import logging

import torch

from tercet_kernels.cpu.loading import cpu_backend, cpu_variants, why_missing
from tercet_kernels.interface import Backend, BackendError
from tercet_kernels.reference.backend import ReferenceBackend

logger = logging.getLogger(__name__)

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_KV_DTYPES = {"int8": "cpu", "fp8": "triton"}  # the backend that has each
_AMPERE = (8, 0)


def choose_backend(
    name: str,
    device_name: str,
    dtype_name: str,
    stored_dtype: str | None,
    threads: int,
    *,
    exact: bool = False,
    kv_dtype: str = "auto",
) -> Backend:
    """Each of the three names may be "auto". `stored_dtype` is the checkpoint's dtype."""
    family = "cpu" if name.startswith("cpu-") else name
    if family not in ("auto", "reference", "triton", "cpu"):
        names = ", ".join(["auto", "reference", "triton", "cpu", *cpu_variants()])
        raise BackendError(f"there is no backend {name!r}; choose from {names}")
    if dtype_name not in ("auto", *_DTYPES):
        raise BackendError(
            f"there is no dtype {dtype_name!r}; choose from auto, {', '.join(_DTYPES)}"
        )
    device = _device("cpu" if family == "cpu" and device_name == "auto" else device_name)
    dtype = _DTYPES.get(dtype_name) or _default_dtype(family, device, stored_dtype)
    torch.set_num_threads(threads)

    fits_cpu = device.type == "cpu" and dtype_name in ("auto", "bfloat16")
    if family == "cpu" and not fits_cpu:
        raise BackendError("the cpu backend computes in bfloat16 on the CPU; use reference instead")
    if family == "cpu" or (family == "auto" and fits_cpu and cpu_variants()):
        _check_kv_dtype("cpu", kv_dtype)  # it is always exact
        return cpu_backend(name if "-" in name else None, threads, int8_kv=kv_dtype == "int8")

    reason = None
    if family == "triton" or (family == "auto" and device.type == "cuda"):
        if not (reason := _why_not_triton(device, dtype)):
            from tercet_kernels.gpu.backend import TritonBackend

            _check_kv_dtype("triton", kv_dtype)
            return TritonBackend(device, dtype, exact=exact, fp8_kv=kv_dtype == "fp8")
        if family == "triton":
            raise BackendError(f"the triton backend is not available: {reason}")
    elif family == "auto" and fits_cpu:
        reason = why_missing()
    _check_kv_dtype("reference", kv_dtype)
    if exact:
        raise BackendError(
            "--exact is not supported on the reference backend, which this model gets"
        )
    if reason:
        precision = str(dtype).removeprefix("torch.")
        logger.warning("running on the slow path, reference in %s: %s", precision, reason)
    return ReferenceBackend(device, dtype)


def _check_kv_dtype(name: str, kv_dtype: str) -> None:
    if (needed := _KV_DTYPES.get(kv_dtype, name)) != name:
        raise BackendError(
            f"--kv-cache-dtype {kv_dtype} is not supported on the {name} backend, which this model "
            f"gets; it is for {needed}"
        )


def _why_not_triton(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type == "cuda":
        if torch.version.hip:
            return "the kernels are for NVIDIA GPUs"
        if (capability := torch.cuda.get_device_capability(device)) < _AMPERE:
            return "this GPU is sm_{}{}, and the kernels need sm_80 or later".format(*capability)
    try:
        import triton
    except ImportError as error:
        return f"Triton does not load ({error})"
    if (device.type == "cpu") != triton.knobs.runtime.interpret:
        return "it needs either a GPU, or the CPU and TRITON_INTERPRET=1"
    if device.type == "cpu" and dtype == torch.bfloat16:
        return "Triton's interpreter is wrong in bfloat16; use float32 or float16"
    if device.type == "cuda":
        try:
            triton.runtime.driver.active.get_current_target()
        except Exception as error:  # it builds its launcher with the machine's C compiler
            return f"Triton cannot reach the driver ({' '.join(str(error).split())})"
    return None


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise BackendError(f"there is no device {name!r}; choose from auto, cpu, cuda, cuda:N")
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise BackendError(f"the device {name} is not available: PyTorch sees {count} GPUs")
    device = torch.device("cuda", int(index or 0))
    built = [int(arch[3:].rstrip("af")) for arch in torch.cuda.get_arch_list() if arch[:3] == "sm_"]
    major, minor = torch.cuda.get_device_capability(device)
    if 10 * major + minor < min(built, default=0):
        raise BackendError(
            f"this PyTorch was not built for sm_{major}{minor}, which {name} is; "
            "install a build for an older CUDA, or use --device cpu"
        )
    return device


def _default_dtype(family: str, device: torch.device, stored_dtype: str | None) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32 if family == "triton" or stored_dtype == "float32" else torch.bfloat16
    has_bfloat16 = torch.cuda.get_device_capability(device) >= _AMPERE
    return torch.bfloat16 if has_bfloat16 and stored_dtype != "float16" else torch.float16
