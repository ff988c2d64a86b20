"""bfloat16 weights in 12 bits: nothing is lost, and no sum changes."""

import psutil
import pytest
import torch

from tercet_kernels.cpu.backend import CpuBackend
from tercet_kernels.cpu.memory import Arena
from tercet_kernels.interface import Routing
from tercet_kernels.quantized import Quantized
from tests.kernels.cases import linear, noise, run, table_rows


def backend_of(name, threads=1, *, compresses=True):
    """The portable variant would not compress, but it must be able to."""
    backend = CpuBackend(name, threads)
    backend.compresses = compresses
    return backend


def with_outliers(outputs, inputs, values):
    """Each of these is at a few random places, and the first two are at the matrix's ends."""
    weight = (noise(outputs, inputs) / 32).flatten()
    random = torch.Generator().manual_seed(1)
    places = torch.randperm(len(weight), generator=random)[: 3 * len(values)]
    weight[places] = torch.tensor(values).repeat(3)
    weight[0], weight[-1] = values[:2]
    return weight.view(outputs, inputs).bfloat16()


def spread_out(outputs, inputs):
    """With far more than 16 exponents."""
    return (noise(outputs, inputs) * (noise(outputs, inputs, seed=1) * 6).exp2()).bfloat16()


def test_every_weight_comes_back_bit_for_bit(cpu):
    backend = backend_of(cpu.name, 3)
    odd = [3e38, -1e-39, 0.0, -0.0, 9e-41, 1e-20, -512.0, torch.inf, -torch.inf, torch.nan]
    scaled = with_outliers(192, 256, odd) * (torch.arange(192)[:, None] // 64 * -20).exp2()
    pruned = with_outliers(64, 512, [5.0, -5.0]).sign() * (torch.arange(512) % 4 < 2)
    for weight in with_outliers(130, 296, odd), scaled.bfloat16(), pruned, torch.zeros(3, 8):
        assert backend.matrix(weight).format == "compressed"
        found = table_rows(backend, weight, range(len(weight)))
        assert torch.equal(found.view(torch.int32), weight.float().view(torch.int32))


def test_every_fp8_code_comes_back_exactly(cpu):
    codes = (torch.arange(70)[:, None] * 3 + torch.arange(300)).to(torch.uint8)
    weight = Quantized.from_codes("fp8", codes, torch.ones(70, 3))
    expected = codes.view(torch.float8_e4m3fn).float()
    found = table_rows(cpu, weight, range(70))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def assert_products_are_those_of_16_bits(name, threads, heights):
    backends = backend_of(name, threads), backend_of(name, threads, compresses=False)
    weight = with_outliers(100, 392, [77.0, -1e4, 0.0, 1e-9, 3e5, -1e-30, 9.0, 1e-12])
    assert [backend.matrix(weight).format for backend in backends] == ["compressed", "bfloat16"]
    for rows in heights:
        build, x = linear(weight, noise(100)), noise(rows, 392, seed=2) / 3
        assert torch.equal(*(run(backend, build, x) for backend in backends))


@pytest.mark.parametrize("threads", [1, 8], ids=["panels", "strips"])
def test_products_are_those_of_16_bits(cpu, threads):
    assert_products_are_those_of_16_bits(cpu.name, threads, [1, 2, 3, 4, 5, 6, 7, 16, 97])


@pytest.mark.parametrize("weight", [spread_out(70, 128), noise(70, 130)], ids=["spread", "ragged"])
def test_a_matrix_that_does_not_fit_the_scheme_stays_in_16_bits(cpu, weight):
    backend = backend_of(cpu.name)
    assert backend.matrix(weight).format == "bfloat16"
    assert torch.equal(table_rows(backend, weight, range(70)), weight.float())


def test_experts_are_compressed_each_if_it_can_be(cpu):
    formats = []

    def build(backend):
        stacks = [
            backend.stack([noise(*shape) / 8, spread_out(*shape) / 2**20, noise(*shape, seed=3)])
            for shape in ((128, 64), (64, 64))
        ]
        formats.append([matrix.format for matrix in stacks[0]])
        return lambda ops, x: ops.experts(*ops.split(x, 64, 3), *stacks, Routing(2, True))

    results = (run(backend_of(cpu.name, compresses=on), build, noise(9, 67)) for on in (1, 0))
    assert torch.equal(*results)
    assert formats[0] == ["compressed", "bfloat16", "compressed"]


def test_a_matrix_takes_three_quarters_of_the_memory(alone):
    weight = noise(512, 1024)
    tensors = backend_of(alone.name).matrix(weight).tensors
    assert sum(each.nbytes for each in tensors if each is not None) < 0.76 * 2 * weight.numel()


def test_what_an_arena_takes_back_is_zeros_and_is_not_resident():
    arena, process = Arena(), psutil.Process()
    whole = arena.zeros(2**26, dtype=torch.uint8).fill_(1)
    before = process.memory_info().rss
    kept = arena.shrink(whole, 1001)
    assert before - process.memory_info().rss > 2**25
    assert kept.all()
    assert not arena.zeros(2**26, dtype=torch.uint8).any()
