"""Quantizing weights, and each cpu variant's matmuls with them."""

import pytest
import torch

from tercet_kernels.quantized import GROUP, Quantized
from tercet_kernels.quantizer import quantize
from tests.kernels.cases import assert_close, compare, linear, noise, run, table_rows

CPU = torch.device("cpu")
pytestmark = pytest.mark.parametrize("bits", [8, 4])


def whole_bytes(rows, inputs):
    """Activations that are exact when each group is quantized to int8."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(-127, 128, (rows, inputs), generator=generator).float()
    x[:, ::GROUP] = 127
    return x * 2.0 ** (torch.arange(inputs) // GROUP % 3 - 8)


def error(rounded, weight):
    return float((rounded - weight).norm() / weight.norm())


def test_rounding_loses_less_than_a_symmetric_grid_of_the_same_size(bits):
    weight = noise(300, 1024) * noise(1, 1024, seed=1).exp() / 50
    groups = weight.unflatten(1, (-1, GROUP))
    step = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -(2 ** (bits - 1))
    symmetric = ((groups / step).round().clamp(max=2 ** (bits - 1) - 1) * step).flatten(1)
    ours = quantize(weight, bits, CPU).values(torch.float32)
    assert error(ours, weight) < 0.9 * error(symmetric, weight)


def test_groups_that_are_zero_constant_or_of_one_sign_are_kept(bits):
    ramp = torch.linspace(1, 2, 45)
    weight = torch.stack([torch.zeros(45), torch.full((45,), -3.0), ramp, -ramp, ramp * 1e-4])
    rounded = quantize(weight, bits, CPU).values(torch.float32)
    torch.testing.assert_close(rounded, weight, rtol=1.5 / 2**bits, atol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_is_not_rounded_away(cpu, bits, bad):
    weight, x = noise(3, 70), noise(2, 70, seed=1)
    weight[1, 40] = x[0, 69] = bad
    finite = run(cpu, linear(quantize(weight, bits, CPU)), x).isfinite()
    assert finite.tolist() == [[False] * 3, [True, False, True]]


def test_the_codes_of_awq_and_gptq_load_without_loss(cpu, reference, bits):
    # Their group size is 128. GPTQ stores each zero point minus one, so a 4-bit one may be 16.
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(2**bits, (70, 256), generator=generator, dtype=torch.uint8)
    zeros = torch.randint(min(2**bits + 1, 256), (70, 2), generator=generator, dtype=torch.uint8)
    scales = (torch.randn(70, 2, generator=generator) * torch.logspace(-7, 1, 70)[:, None]).half()
    theirs = (codes.unflatten(1, (2, 128)).float() - zeros[..., None]) * scales[..., None]
    ours = Quantized.from_codes(
        f"int{bits}", codes, *(t.repeat_interleave(4, 1) for t in (scales, zeros))
    )
    for backend in cpu, reference:
        assert torch.equal(table_rows(backend, ours, range(70)), theirs.flatten(1))


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 13, 200])
def test_products_are_exact_over_odd_shapes(cpu, reference, bits, rows):
    for inputs in 1, 33, 128, 301:
        for outputs, biased in (1, False), (64, False), (201, True):
            weight = quantize(noise(outputs, inputs, seed=1), bits, CPU)
            bias = noise(outputs, seed=2) if biased else None
            compare(cpu, reference, linear(weight, bias), whole_bytes(rows, inputs))


def test_the_largest_codes_do_not_overflow_a_sum(cpu, bits):
    top = 2**bits - 1
    codes = torch.full((1, GROUP), top, dtype=torch.uint8)
    weight = Quantized.from_codes(f"int{bits}", codes, torch.ones(1, 1).half(), codes[:, :1] * 0)
    x = torch.arange(-127.0, 128)[:, None].repeat(1, GROUP)
    x[:, 0] = x[:, 0].sign() * 127
    assert torch.equal(run(cpu, linear(weight), x), x.sum(1, keepdim=True) * top)


def test_an_outlier_coarsens_only_its_own_group(cpu, reference, bits):
    weight, x = noise(64, 256), noise(5, 256, seed=1)
    weight[:, :GROUP], x[:, 0] = 0, 1e4
    build = linear(quantize(weight, bits, CPU))
    assert_close(run(cpu, build, x), run(reference, build, x), 0.01)


def test_the_group_of_an_outlier_keeps_its_small_values(cpu, reference, bits):
    weight, x = quantize(noise(64, 512), bits, CPU), noise(5, 512, seed=1)
    x[:, 40] = 1000  # at this step size, int8 would round all its neighbours to 0
    for rows in 1, 5:
        found, exact = (run(backend, linear(weight), x[:rows]) for backend in (cpu, reference))
        assert (found - exact).square().mean().sqrt() < 0.2  # they add up to about 5.6


def test_a_row_does_not_depend_on_its_batch(cpu, bits):
    build, x = linear(quantize(noise(150, 333, seed=1), bits, CPU)), noise(200, 333) / 3
    whole = run(cpu, build, x)
    for rows in 1, 2, 3, 5, 7, 97:
        assert torch.equal(run(cpu, build, x[-rows:]), whole[-rows:])
