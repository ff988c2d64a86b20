"""Ranks the kernels' variants for a processor. Nothing is timed, so equal machines reply alike."""

from collections.abc import Collection

_AVX512 = {"avx512bw", "avx512dq", "avx512vl"}
_VNNI = {*_AVX512, "avx512_vnni"}
_NEEDS: dict[str, set[str]] = {
    "amx": {*_VNNI, "amx_bf16", "amx_int8"},
    "avx512bf16": {*_VNNI, "avx512_bf16"},
    "avx512vnni": _VNNI,
    "avx512": _AVX512,
    "avx2": {"avx2", "fma"},  # every processor with these two also has F16C
    "neon": {"asimddp"},
    "portable": set(),
}


def preferred_variants(vendor: str, features: Collection[str]) -> list[str]:
    """The variants that a processor can run, preferred first. Names are as in `/proc/cpuinfo`."""
    variants = [name for name, needs in _NEEDS.items() if needs.issubset(features)]
    # On Intel's cores `vdpbf16ps` is slower than the two float32 FMAs that it stands for. On AMD's
    # Zen 4 and 5 it is faster.
    if vendor == "GenuineIntel" and "avx512bf16" in variants:
        variants.remove("avx512bf16")
        variants.insert(variants.index("avx512vnni") + 1, "avx512bf16")
    return variants


def compresses(backend: str) -> bool:
    """Whether it keeps bfloat16 in 12 bits. Without a byte shuffle, that would be much slower."""
    return backend.startswith("cpu-") and backend != "cpu-portable"
