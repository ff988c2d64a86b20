"""The amx variant as it is shipped, on emulated tiles. A machine with real ones needs none of this:
there the `cpu` fixture has the variant, like any other."""

import ctypes
import subprocess

import pytest
import torch

from tercet_kernels.cpu import _native, loading
from tercet_kernels.cpu.loading import cpu_backend, cpu_variants
from tercet_kernels.cpu.packing import PackedMatrix
from tercet_kernels.interface import BackendError
from tests.kernels.cases import LAYOUTS, assert_close, linear, noise, plain, run, weight_of
from tests.kernels.cpu import test_operations
from tests.kernels.cpu.emulation import products
from tests.kernels.cpu.emulation.remote import HERE

BFLOAT16, INT8 = 0, 1


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    if "amx" not in _native.built_variants():
        pytest.skip("the amx variant was not built: it needs Linux, x86-64 and binutils 2.36")
    if "amx_bf16" in _native.processor_features():
        pytest.skip("this processor has real tiles")
    if "cpu-avx512vnni" not in cpu_variants():
        pytest.skip("only the tiles are emulated, and this processor lacks AVX-512 VNNI")
    path = tmp_path_factory.mktemp("tiles") / "tiles.so"
    flags = "-std=c++17", "-O3", "-mfma", "-shared", "-fPIC"
    subprocess.run(["c++", *flags, HERE / "tiles.cpp", "-o", path], check=True)
    library = ctypes.CDLL(path)
    library.take_fault.restype, library.is_configured.restype = ctypes.c_char_p, ctypes.c_bool
    library.forbid.argtypes = ctypes.c_void_p, ctypes.c_size_t
    return library


@pytest.fixture
def tiles(emulator, monkeypatch):
    """Makes this machine a Xeon with AMX, and fails the test if a tile is misused."""
    features = [*_native.processor_features(), "amx_bf16", "amx_int8"]
    monkeypatch.setattr(_native, "processor_features", lambda: features)
    monkeypatch.setattr(_native, "processor_vendor", lambda: "GenuineIntel")
    loading._usable_variants.cache_clear()
    emulator.start_emulating()
    yield emulator
    emulator.stop_emulating()
    emulator.break_products(-1)
    emulator.forbid(0, 0)
    loading._usable_variants.cache_clear()
    assert emulator.take_fault() is None


@pytest.fixture
def amx(tiles):
    return cpu_backend("cpu-amx", 1)


def test_it_is_the_default_where_its_self_check_passes(tiles):
    for kind in BFLOAT16, INT8:
        tiles.take_product_count(kind)
    assert cpu_backend(None, 1).name == "cpu-amx"
    assert all(tiles.take_product_count(kind) > 0 for kind in (BFLOAT16, INT8))


@pytest.mark.parametrize("kind", [BFLOAT16, INT8])
def test_tiles_that_fail_the_self_check_are_not_offered(tiles, caplog, kind):
    tiles.break_products(kind)
    assert cpu_backend(None, 1).name == "cpu-avx512vnni"
    assert "cpu-amx gave wrong products in its self-check" in caplog.text
    with pytest.raises(BackendError, match="cannot run cpu-amx"):
        cpu_backend("cpu-amx", 1)


@pytest.mark.parametrize("format", products.FORMATS)
def test_products_are_exact_and_do_not_depend_on_their_task(amx, tiles, format):
    kind = BFLOAT16 if format in ("bfloat16", "compressed", "FP8") else INT8
    tiles.take_product_count(kind)
    products.assert_products_are_exact(amx, format)
    assert tiles.take_product_count(kind) > 0
    many = cpu_backend("cpu-amx", 4)
    build, x, result = products.assert_rows_do_not_depend_on_their_task(amx, many, format)
    if kind == INT8:
        products.assert_identical(result, run(cpu_backend("cpu-avx512vnni", 1), build, x))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_extreme_codes_do_not_overflow_a_sum(amx, layout):
    x = torch.tensor([[127.0] * 32, [-127.0] * 32] * 8)
    for code in 0, LAYOUTS[layout][1] - 1 - (layout == "FP8"):
        weight = weight_of(layout, 3, 32, code)
        assert_close(run(amx, linear(weight), x), x @ weight.values(torch.float32).T, 1e-5)


@pytest.mark.parametrize("bits", [None, 4])
def test_experts_and_adapters_match(amx, reference, bits):
    test_operations.test_experts_and_adapters_match(amx, reference, 200, bits)


@pytest.mark.parametrize("inputs", [1, 31, 130])
def test_a_tile_reads_nothing_beyond_the_inputs(amx, tiles, inputs):
    weight, x = noise(128, inputs), noise(3, inputs, seed=1)
    expected = run(amx, linear(weight), x)[:, :64]
    weight[64:] = torch.nan  # in memory, this panel's words follow those of the first
    words, *others = amx.matrix(weight).tensors
    memory = torch.cat([words.flatten(), torch.zeros(1024, dtype=torch.int32)])
    tiles.forbid(memory[words.numel() :].data_ptr(), 4096)
    matrix = PackedMatrix("bfloat16", inputs, 128, [memory[:-1024].view_as(words), *others])
    assert torch.equal(run(amx, plain(lambda ops, x: ops.linear(x, matrix)), x)[:, :64], expected)


@pytest.mark.parametrize("format", ["bfloat16", "Q4_0"])
def test_another_library_may_use_the_tiles_between_two_products(amx, tiles, format):
    build, x = linear(products.weight_in(format, 64, 64)), noise(20, 64)
    expected = run(amx, build, x)
    assert not tiles.is_configured()
    tiles.configure_as_another_library()
    assert torch.equal(run(amx, build, x), expected)
