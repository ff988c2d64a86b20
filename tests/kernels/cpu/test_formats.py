"""Each cpu variant's products with every format of codes and type of scales."""

import pytest
import torch

from tests.kernels.cases import LAYOUTS, assert_close, linear, noise, run, table_rows, weight_of
from tests.kernels.cpu.test_quantized import whole_bytes

pytestmark = pytest.mark.parametrize("layout", LAYOUTS)


def test_a_table_gives_back_the_values_of_its_codes(cpu, layout):
    weight = weight_of(layout, 70, 600)
    assert_close(table_rows(cpu, weight, range(70)), weight.values(torch.float32), 2e-7)


def test_products_are_exact_whatever_the_batch(cpu, layout):
    for outputs, inputs in (1, 33), (130, 600):
        weight, x = weight_of(layout, outputs, inputs), whole_bytes(101, inputs)
        whole = run(cpu, linear(weight), x)
        expected = (x.double() @ weight.values(torch.float64).T).float()
        assert (whole - expected).abs().max() < 2e-6 * expected.abs().max()
        x = noise(101, inputs) * noise(101, inputs, seed=1).exp()  # some groups have outliers
        whole = run(cpu, linear(weight), x)
        for rows in 1, 2, 3, 7:
            assert torch.equal(run(cpu, linear(weight), x[-rows:]), whole[-rows:])


def test_the_extreme_codes_do_not_overflow_a_sum(cpu, layout):
    x = torch.tensor([[127.0] * 32, [-127.0] * 32, [127.0, 127, -127, -127] * 8])
    for code in 0, 2, 6, 7, LAYOUTS[layout][1] - 1 - (layout == "FP8"):
        weight = weight_of(layout, 3, 32, code)
        values = weight.values(torch.float32)
        error = run(cpu, linear(weight), x) - x @ values.T
        assert error.abs().max() <= 1e-5 * 127 * 32 * values.abs().max()


def test_what_is_not_finite_is_not_rounded_away(cpu, layout):
    x = noise(3, 64)
    x[0, 5], x[1, 40] = torch.nan, torch.inf
    finite = run(cpu, linear(weight_of(layout, 2, 64)), x).isfinite()
    assert finite.tolist() == [[False] * 2, [False] * 2, [True] * 2]
    if layout == "FP8":
        assert run(cpu, linear(weight_of(layout, 2, 64, 0xFF)), x).isnan().all()
