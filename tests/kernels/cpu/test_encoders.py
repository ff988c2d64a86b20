"""The encoders' operations on each cpu variant, in both of its precisions."""

import pytest
import torch

from tercet_kernels.cpu.loading import cpu_backend
from tercet_kernels.interface import Batch, Capacity, Span
from tests.kernels.cases import EXACT, assert_close, compare, linear, noise, run, table_rows


@pytest.fixture(scope="module")
def float32(cpu):
    return cpu_backend(cpu.name, 3, torch.float32)


@pytest.mark.parametrize("rows", [1, 7, 100])
def test_a_float32_matrix_is_not_rounded(float32, reference, rows):
    for outputs, inputs in (1, 1), (63, 17), (400, 257):
        weight = noise(outputs, inputs, seed=1) / 3
        compare(float32, reference, linear(weight, noise(outputs)), noise(rows, inputs) / 3)
        assert torch.equal(table_rows(float32, weight, range(outputs)), weight)


@pytest.mark.parametrize("width", [2, 17, 384])
@pytest.mark.parametrize("biased", [False, True])
def test_layer_norm_matches(cpu, reference, width, biased):
    weight, bias = noise(width, seed=1), noise(width, seed=2) if biased else None

    def build(backend):
        return lambda ops, x: ops.layer_norm(x, weight, bias, 1e-2)

    compare(cpu, reference, build, noise(9, width) + 3)


def test_the_exact_gelu_matches(cpu, reference):
    x = torch.cat([torch.linspace(-12, 12, 598), torch.tensor([-1e20, 1e20])]).view(-1, 2)
    compare(cpu, reference, lambda _: lambda ops, x: ops.activate(x, "gelu_erf"), x, 1e-6)
    compare(cpu, reference, lambda _: lambda ops, x: ops.gated(x, "gelu_erf"), x[:-1])


def attend(backend, shape, inputs, **options):
    heads, kv_heads, dim = shape

    def build(backend):
        widths = heads * dim, kv_heads * dim, kv_heads * dim
        return lambda ops, x: ops.span_attention(*ops.split(x, *widths), dim, dim**-0.5, **options)

    spans = [Span(0, len(rows), [[0] * len(rows)], 0) for rows in inputs]
    return run(backend, build, torch.cat(inputs), spans)


@pytest.mark.parametrize("shape", [(1, 1, 3), (4, 2, 32), (2, 2, 72)])
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": 65}, {"causal": True, "window": 2}], ids=str
)
def test_span_attention_matches_whatever_the_batch(cpu, float32, reference, shape, options):
    width = (shape[0] + 2 * shape[1]) * shape[2]
    inputs = [noise(rows, width, seed=rows) for rows in (1, 301, 17, 128)]
    expected = attend(reference, shape, inputs, **options)
    for backend, tolerance in (float32, EXACT), (cpu, 0.02):
        assert_close(ours := attend(backend, shape, inputs, **options), expected, tolerance)
        beside_nans = attend(backend, shape, [inputs[3] * torch.nan, inputs[2]], **options)
        assert torch.equal(beside_nans[128:], ours[302:319])


def test_stages_share_their_buffers(cpu):
    stages = [lambda ops, by=by: ops.scale(ops.input_features(0, 5), by) for by in (2, 3, 5)]
    x, places = torch.ones(2, 5), set()
    for program in cpu.record_stages(stages, Capacity(4, 1, 4)):
        result = program(Batch([-1, -2], [Span(0, 2, (), 0)], x))
        places.add(result.data_ptr())
        x = result.clone()
    assert x.eq(30).all()
    assert len(places) < 3
