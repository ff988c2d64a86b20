from pathlib import Path

import pytest
import torch

from tercet_kernels.cpu import _native
from tercet_kernels.cpu.loading import cpu_variants
from tercet_kernels.cpu.variants import preferred_variants
from tercet_kernels.interface import BackendError
from tercet_kernels.selection import choose_backend


def test_the_default_on_a_cpu_is_the_preferred_variant():
    assert choose_backend("auto", "cpu", "auto", "float16", 2).name == cpu_variants()[0]


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="reads Linux's processor flags")
def test_every_variant_that_the_processor_has_is_offered():
    words = Path("/proc/cpuinfo").read_text().split()
    vendor = words[words.index("vendor_id") + 2] if "vendor_id" in words else ""
    assert _native.processor_vendor() == vendor
    if "amx_bf16" not in _native.processor_features():  # a sandbox may list tiles, and refuse them
        words = [word for word in words if word != "amx_bf16"]
    assert cpu_variants() == [f"cpu-{name}" for name in preferred_variants(vendor, words)]


SKYLAKE = "avx2 fma avx512bw avx512dq avx512vl"
BF16 = f"{SKYLAKE} avx512_vnni avx512_bf16"


@pytest.mark.parametrize(
    ("vendor", "features", "expected"),
    [
        ("AuthenticAMD", BF16, "avx512bf16 avx512vnni avx512 avx2"),
        ("GenuineIntel", BF16, "avx512vnni avx512bf16 avx512 avx2"),
        ("GenuineIntel", f"{BF16} amx_bf16 amx_int8", "amx avx512vnni avx512bf16 avx512 avx2"),
        ("GenuineIntel", f"{BF16} amx_int8", "avx512vnni avx512bf16 avx512 avx2"),
        ("GenuineIntel", f"{SKYLAKE} avx512_vnni", "avx512vnni avx512 avx2"),
        ("GenuineIntel", f"{SKYLAKE} avx512_bf16 amx_bf16 amx_int8", "avx512 avx2"),
        ("AuthenticAMD", "avx2 fma", "avx2"),
        ("GenuineIntel", "avx2", ""),
        ("", "asimd asimddp", "neon"),
        ("", "asimd", ""),
    ],
)
def test_variants_are_ranked_by_vendor_and_features(vendor, features, expected):
    assert preferred_variants(vendor, features.split()) == [*expected.split(), "portable"]


@pytest.mark.parametrize("name", cpu_variants())
def test_a_variant_that_works_passes_the_self_check(name):
    assert _native.passes_self_check(name.removeprefix("cpu-"))


def test_float32_on_a_cpu_means_the_reference():
    backend = choose_backend("auto", "cpu", "float32", "bfloat16", 2)
    assert (backend.name, backend.dtype) == ("reference", torch.float32)


@pytest.mark.parametrize(
    ("name", "device", "dtype", "complaint"),
    [
        ("fast", "auto", "auto", "no backend 'fast'"),
        ("cpu-sse", "auto", "auto", "cannot run cpu-sse"),
        ("cpu", "auto", "float32", "computes in bfloat16"),
        ("auto", "tpu", "auto", "no device 'tpu'"),
        ("auto", "cuda:99", "auto", "not available"),
        ("auto", "auto", "int3", "no dtype 'int3'"),
    ],
)
def test_an_impossible_choice_is_refused_by_name(name, device, dtype, complaint):
    with pytest.raises(BackendError, match=complaint):
        choose_backend(name, device, dtype, None, 2)


def test_a_gpu_below_sm_80_gets_float16_on_the_reference_and_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    with pytest.raises(BackendError, match="not built for sm_70"):
        choose_backend("auto", "auto", "auto", "bfloat16", 2)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_70", "sm_90a"])
    backend = choose_backend("auto", "auto", "auto", "bfloat16", 2)
    assert (backend.name, backend.dtype, backend.device.type) == (
        "reference",
        torch.float16,
        "cuda",
    )
    assert "reference in float16: this GPU is sm_70" in caplog.text
    with pytest.raises(BackendError, match="need sm_80"):
        choose_backend("triton", "auto", "auto", "bfloat16", 2)


def test_triton_on_a_cpu_needs_the_interpreter_and_not_bfloat16(monkeypatch):
    pytest.importorskip("triton")
    with pytest.raises(BackendError, match="wrong in bfloat16"):
        choose_backend("triton", "cpu", "bfloat16", None, 2)
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(BackendError, match="TRITON_INTERPRET=1"):
        choose_backend("triton", "cpu", "float32", None, 2)


@pytest.mark.parametrize(
    ("name", "options", "flag"),
    [
        ("cpu", {"kv_dtype": "fp8"}, "--kv-cache-dtype fp8"),
        ("reference", {"kv_dtype": "int8"}, "--kv-cache-dtype int8"),
        ("reference", {"exact": True}, "--exact"),
    ],
)
def test_an_option_that_a_backend_cannot_follow_is_refused(name, options, flag):
    with pytest.raises(BackendError, match=f"{flag} is not supported on the {name} backend"):
        choose_backend(name, "cpu", "auto", None, 2, **options)
