"""The row-wise kernels and the products, against the reference in float32."""

import math

import pytest
import torch

from tercet_kernels.caches import KVSpec
from tercet_kernels.interface import (
    Batch,
    Capacity,
    ClampedSwiGLU,
    PendingTokens,
    RopeTable,
    Routing,
    SamplingRow,
    Span,
)
from tercet_kernels.quantizer import quantize
from tests.kernels.cases import (
    LAYOUTS,
    assert_close,
    assert_routes_match,
    cache_of,
    compare,
    linear,
    noise,
    norms,
    on_views,
    plain,
    routing_weights,
    run,
    table_rows,
    weight_of,
)


def test_embed_takes_table_rows_ready_embeddings_and_carried_tokens(triton):
    weight, ready = noise(131, 17), noise(2, 17, seed=1)
    table = triton.matrix(weight)
    program = triton.record(lambda ops: ops.embed(table), Capacity(40, 2, 16))
    samples = triton.sample(torch.eye(131, device=triton.device)[[7, 99]], [SamplingRow()] * 2)
    pending = PendingTokens(samples, {2: 1, 4: 0})
    rows = program(Batch([130, -2, 0, -1, 0], [Span(0, 5, [[0]], True)], ready, pending))
    expected = torch.stack([weight[130], ready[1], weight[99], ready[0], weight[7]])
    assert torch.equal(rows[:5].cpu(), expected.to(triton.dtype))


@pytest.mark.parametrize("width", [1, 17, 1030])
def test_norms_and_the_gated_activation_match(triton, reference, tolerance, width):
    for output in range(3):
        compare(triton, reference, norms(width, output), noise(3, width), tolerance)
    for spread in 1, 30:
        inputs = noise(3, 2 * width) * 2 ** round(math.log2(spread))
        compare(triton, reference, lambda _: lambda ops, x: ops.gated(x, "silu"), inputs, tolerance)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (19, 301, 45), (133, 96, 70)])
def test_quantized_weights_match(triton, reference, tolerance, bits, rows, inputs, outputs):
    weight = quantize(noise(outputs, inputs, seed=1), bits, reference.device)
    bias = noise(outputs, seed=2) if rows == 19 else None
    compare(triton, reference, linear(weight, bias), noise(rows, inputs), tolerance)
    assert torch.equal(table_rows(triton, weight, range(outputs)), weight.values(triton.dtype))


@pytest.mark.parametrize("width", [1, 128, 301, 2048])
def test_given_embeddings_pass_through_a_look_up(triton, width):
    table, given = triton.matrix(noise(2, width, seed=1)), noise(5, width)
    found = run(triton, lambda _: lambda ops, x: ops.embed(table), given)
    assert torch.equal(found, given.to(triton.dtype).float())


def test_sampled_rows_are_the_last_of_each_span(triton):
    spans = [Span(0, 3, [[0]], 1), Span(0, 1, [[0]], 0), Span(0, 5, [[0]], 3)]
    rows = run(triton, lambda _: lambda ops, x: ops.sampled_rows(x), noise(9, 5), spans)
    assert torch.equal(rows[:4], noise(9, 5)[[2, 6, 7, 8]].to(triton.dtype).float())


def test_a_span_that_outgrows_its_table_never_reaches_the_device(triton):
    table = triton.matrix(noise(2, 2))
    cache_of(triton, KVSpec(1, 2), 3)
    program = triton.record(lambda ops: ops.embed(table), Capacity(4, 1, 32))
    for span in Span(16, 1, [[0]], True), Span(32, 1, [[0, 1, 2]], True):
        with pytest.raises(ValueError, match="outgrown"):
            program(Batch([0], [span]))


@pytest.mark.parametrize(("rows", "bits"), [(40, None), (3, 4)])
def test_experts_and_adapters_match(triton, reference, tolerance, rows, bits):
    assert_routes_match(triton, reference, rows, bits, 2 * tolerance)


@pytest.mark.half
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_format_is_read_with_its_own_values(triton, tolerance, layout):
    triton.target = triton.target._replace(
        sm_count=99, capability=80
    )  # split-K; no FP8 activations
    weight = weight_of(layout, 70, 1100)
    values = weight.values(torch.float32)
    assert torch.equal(table_rows(triton, weight, [0, 69]), values[[0, 69]].to(triton.dtype))
    for rows in 3, 40:
        x, bias = noise(rows, 1100) / 2**12, noise(70)
        assert_close(run(triton, linear(weight, bias), x), x @ values.T + bias, tolerance)


@pytest.mark.half
def test_fp8_products_round_each_row_of_the_activations(triton, device, tolerance):
    if device == "cpu":
        triton.target = triton.target._replace(capability=89)
    elif not triton.target.has_fp8:
        pytest.skip("this GPU has no FP8")
    weight, x = weight_of("FP8", 70, 384), (noise(40, 384) / 64).to(triton.dtype).float()
    scales = x.abs().amax(-1, keepdim=True) / 448
    rounded = (x / scales).to(torch.float8_e4m3fn).float() * scales
    x[1, 5] = torch.nan
    found = run(triton, linear(weight), x)
    assert found[1].isnan().all()
    assert_close(found[2:], rounded[2:] @ weight.values(torch.float32).T, tolerance)


@pytest.mark.half
@pytest.mark.parametrize("layout", [None, "Q4_K", "FP8"])
def test_an_exact_product_does_not_depend_on_its_batch(exact, layout):
    exact.target = exact.target._replace(sm_count=99)
    weight, x = weight_of(layout, 70, 1100) if layout else noise(70, 1100), noise(40, 1100) / 2**12
    whole = run(exact, linear(weight), x)
    for rows in 1, 17:
        assert torch.equal(run(exact, linear(weight), x[-rows:]), whole[-rows:])


@pytest.mark.parametrize("function", ["silu", "gelu", "sigmoid", "tanh", "signed_sqrt"])
def test_functions_match_from_tiny_to_huge_inputs_and_keep_nan(
    triton, reference, tolerance, function
):
    sizes = torch.logspace(-4, 3, 300).to(triton.dtype).float()
    x = torch.cat([-sizes, sizes, torch.tensor([0, torch.nan])])[None]
    build = plain(lambda ops, x: ops.activate(x, function))
    ours, theirs = run(triton, build, x), run(reference, build, x)
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=1e-6, equal_nan=True)


def test_operations_take_views_of_the_sampled_rows(triton, reference, tolerance):
    def result(backend, operation):
        def forward(ops, x):
            return operation(ops, *ops.split(ops.sampled_rows(x), 5, 30, 30, 1)[1:3])

        spans = [Span(0, 3, [[0]], 1), Span(0, 2, [[0]], 2)]
        return run(backend, plain(forward), noise(5, 66), spans)[:3]

    theirs = on_views(reference)
    for name, ours in on_views(triton).items():
        assert_close(result(triton, ours), result(reference, theirs[name]), tolerance)


def test_what_is_read_from_the_batch_matches(triton, reference, tolerance):
    def result(backend):
        table, values = backend.matrix(noise(70, 5)), backend.constant(noise(40, seed=2))
        columns = 0.8 ** torch.arange(5), 1 + noise(5) / 8, torch.arange(5) % 3
        rope = RopeTable(*map(backend.constant, columns))

        def forward(ops):
            embedded = ops.embed(table, 2.5, first_token=3), ops.embed(table, 1, 65, image_token=66)
            others = ops.token_column(9), ops.by_position(values), ops.rotations(rope)
            return ops.concat([*embedded, ops.input_features(5, 6), *others])

        spans, places = [Span(37, 3, [], 0), Span(0, 3, [], 0)], [(n, 9, 3 * n) for n in range(6)]
        batch = Batch([69, -2, 0, 3, -1, 64], spans, noise(2, 12, seed=1), rope_positions=places)
        return backend.record(forward, Capacity(6, 2, 40))(batch)[:6].cpu()

    assert_close(result(triton), result(reference), tolerance)


@pytest.mark.parametrize("dtype", ["float32"])
@pytest.mark.parametrize(
    ("experts", "routing"),
    [
        (130, Routing(10, True)),
        (3, Routing(3, False, scales=noise(3))),
        (21, Routing(4, True, "sigmoid", noise(21) - 2, 7, 2, noise(21, seed=1))),
        (21, Routing(4, False, "softmax", None, 3, 1)),
    ],
)
def test_each_way_of_routing_matches_and_a_nan_spoils_only_its_row(
    triton, reference, experts, routing
):
    logits = torch.randn(4, experts, generator=torch.Generator().manual_seed(0)) * 2
    theirs = routing_weights(reference, logits, routing)
    logits[0, 1] = torch.nan
    ours = routing_weights(triton, logits, routing)
    assert ours[0].isnan().any()
    assert torch.equal(ours[1:] != 0, theirs[1:] != 0)
    assert_close(ours[1:], theirs[1:], 1e-5)


@pytest.mark.half
@pytest.mark.parametrize("activation", ["gelu", ClampedSwiGLU(1.702, 1.5)], ids=str)
def test_experts_with_biases_match(triton, reference, tolerance, activation):
    def build(backend):
        stacks = [
            backend.stack((noise(*shape, seed=i) / 8 for i in range(2)), noise(2, shape[0]))
            for shape in ((2 * 33, 70), (70, 33))
        ]
        routing = Routing(2, True)
        return lambda ops, x: ops.experts(*ops.split(x, 70, 2), *stacks, routing, activation)

    compare(triton, reference, build, noise(35, 72), tolerance)  # enough rows for the large tiles
