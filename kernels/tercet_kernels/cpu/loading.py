"""Loads the C++ extension, which is missing if Tercet was installed without a compiler."""

import logging
from functools import cache
from importlib import import_module, resources

import torch

from tercet_kernels.cpu.variants import preferred_variants
from tercet_kernels.interface import Backend, BackendError

logger = logging.getLogger(__name__)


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
    """The instruction-set variants that this machine can run, preferred first."""
    return [] if why_missing() else [f"cpu-{variant}" for variant in _usable_variants()]


@cache
def _usable_variants() -> list[str]:
    from tercet_kernels.cpu import _native

    ranked = preferred_variants(_native.processor_vendor(), _native.processor_features())
    variants = [variant for variant in ranked if variant in _native.built_variants()]
    if "amx" in variants and not _native.passes_self_check("amx"):
        variants.remove("amx")
        logger.warning(
            "cpu-amx gave wrong products in its self-check, so it is not offered; the default is "
            "cpu-%s",
            variants[0],
        )
    return variants


def cpu_backend(
    name: str | None, threads: int, dtype: torch.dtype = torch.bfloat16, *, int8_kv: bool = False
) -> Backend:
    """The named variant, or the preferred one."""
    if reason := why_missing():
        raise BackendError(f"the cpu backend is not available: {reason}")
    variants = cpu_variants()
    if name is not None and name not in variants:
        raise BackendError(f"this machine cannot run {name}; it can run {', '.join(variants)}")
    from tercet_kernels.cpu.backend import CpuBackend

    return CpuBackend(name or variants[0], threads, dtype, int8_kv=int8_kv)
