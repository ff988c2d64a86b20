"""The checks of linear layers that the emulated variants have in common."""

import torch

from tercet_kernels.quantized import Quantized
from tests.kernels.cases import LAYOUTS, assert_close, linear, noise, run, weight_of
from tests.kernels.cpu.test_quantized import whole_bytes

FORMATS = ["bfloat16", "compressed", *LAYOUTS]
# Each height of a register tile, and one to six AMX tiles, of which the last may have spare rows.
ROWS = [1, 2, 3, 4, 5, 6, 15, 16, 17, 33, 49, 81, 96]


def weight_in(format, outputs, inputs):
    return weight_of(format, outputs, inputs) if format in LAYOUTS else noise(outputs, inputs)


def width_for(format, inputs):
    """Only whole octets are compressed."""
    if format == "bfloat16":
        return inputs + (inputs % 8 == 0) * 2
    return inputs + -inputs % 8 if format == "compressed" else inputs


def assert_products_are_exact(backend, format):
    """The activations are exact in bfloat16 and in int8, so only the sums are rounded."""
    for rows, outputs, inputs in (1, 1, 1), (17, 3, 33), (2, 64, 128), (50, 130, 300):
        inputs = width_for(format, inputs)
        weight, x, bias = (
            weight_in(format, outputs, inputs),
            whole_bytes(rows, inputs),
            noise(outputs),
        )
        values = weight.values(torch.float64) if isinstance(weight, Quantized) else weight.double()
        expected = (x.double() @ values.T + bias).float()
        assert_close(run(backend, linear(weight, bias), x), expected, 5e-6)


def assert_rows_do_not_depend_on_their_task(by_panel, by_strip, format):
    """`by_strip` has so many threads that a task is one strip. Returns the case and its result."""
    inputs = width_for(format, 270)
    build = linear(weight_in(format, 64, inputs))
    x = noise(100, inputs) * noise(100, inputs, seed=1).exp()  # some groups have outliers
    x[-20, 7] = torch.nan
    whole = run(by_panel, build, x)
    assert whole.isnan().any(1).nonzero().tolist() == [[80]]
    for rows in ROWS:
        for backend in by_panel, by_strip:
            assert_identical(run(backend, build, x[-rows:]), whole[-rows:])
    return build, x, whole


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
