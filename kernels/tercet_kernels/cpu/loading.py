"""Loads the C++ extension, which is missing if Tercet was installed without a compiler."""

from importlib import import_module, resources

import torch

from tercet_kernels.interface import Backend, BackendError


def why_missing() -> str | None:
    """Why the extension cannot be used, or None if it can."""
    try:
        import_module("tercet_kernels.cpu._native")
    except ImportError as error:
        note = resources.files("tercet_kernels.cpu") / "not-built.txt"
        if note.is_file():
            return f"the C++ extension was not built, as {note.read_text()}; fix that and reinstall"
        return f"the C++ extension does not load ({error})"
    return None


def cpu_variants() -> list[str]:
    """The instruction-set variants that this CPU can run, fastest first."""
    if why_missing():
        return []
    from tercet_kernels.cpu import _native

    return [f"cpu-{variant}" for variant in _native.variants()]


def cpu_backend(name: str | None, threads: int, dtype: torch.dtype = torch.bfloat16) -> Backend:
    """The named variant, or the fastest."""
    if reason := why_missing():
        raise BackendError(f"the cpu backend is not available: {reason}")
    variants = cpu_variants()
    if name is not None and name not in variants:
        raise BackendError(f"this machine cannot run {name}; it can run {', '.join(variants)}")
    from tercet_kernels.cpu.backend import CpuBackend

    return CpuBackend(name or variants[0], threads, dtype)
