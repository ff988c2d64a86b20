"""Each cpu variant's products with every format of codes and type of scales."""

import pytest
import torch

from tercet_kernels.quantized import Quantized
from tests.kernels.cases import assert_close, linear, noise, run, table_rows
from tests.kernels.cpu.test_quantized import whole_bytes

HALF, E4M3, E8M0 = torch.float16, torch.float8_e4m3fn, torch.float8_e8m0fnu
# The format, its number of codes, its group, and the type of each tensor of scales.
LAYOUTS = {
    "Q4_0": ("int4", 16, 32, {"scales": HALF}),
    "Q5_1": ("int5", 32, 32, {"scales": HALF, "mins": HALF}),
    "Q4_K": (
        *("int4", 16, 32),
        {"scales": torch.uint8, "mins": torch.uint8, "super_scales": HALF, "super_mins": HALF},
    ),
    "Q6_K": ("int6", 64, 16, {"scales": torch.int8, "super_scales": HALF}),
    "int8": ("int8", 256, 32, {"scales": torch.bfloat16}),
    "IQ4_XS": ("iq4", 16, 32, {"scales": torch.int8, "super_scales": HALF}),
    "MXFP4": ("fp4", 16, 32, {"scales": E8M0}),
    "NVFP4": ("nvfp4", 16, 16, {"scales": E4M3, "super_scales": torch.float32}),
    "FP8": ("fp8", 256, 128, {"scales": torch.float32}),
}
pytestmark = pytest.mark.parametrize("layout", LAYOUTS)


def weight_of(layout, outputs, inputs, code=None):
    (format, count, group, types), random = LAYOUTS[layout], torch.Generator().manual_seed(0)
    codes = torch.randint(count, (outputs, inputs), generator=random, dtype=torch.uint8)
    codes = codes.masked_fill(codes & 0x7F == 0x7F, 0) if format == "fp8" else codes  # NaN

    def scales(name, dtype):
        shape = outputs, -(-(inputs + -inputs % 32) // (256 if "super" in name else group))
        values = torch.rand(shape, generator=random)
        if dtype.is_floating_point:
            return (values**3 + 1e-3).to(dtype)  # some are subnormal in FP8
        return (values * 255 + torch.iinfo(dtype).min).to(dtype)

    tensors = {name: scales(name, dtype) for name, dtype in types.items()}
    return Quantized.from_codes(format, codes if code is None else codes.fill_(code), **tensors)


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
    for code in 0, 7, LAYOUTS[layout][1] - 1 - (layout == "FP8"):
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
