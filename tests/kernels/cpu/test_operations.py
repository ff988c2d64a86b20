"""Each operation of each cpu variant, against the reference in float32."""

import pytest
import torch

from tercet_kernels.interface import Batch, Capacity, ClampedSwiGLU, RopeTable, Routing, Span
from tercet_kernels.quantizer import quantize
from tests.kernels.cases import (
    EXACT,
    assert_close,
    assert_routes_match,
    compare,
    linear,
    noise,
    norms,
    on_views,
    plain,
    routing_weights,
    run,
)

ROWS = [1, 2, 5, 7, 13, 97, 200]
WIDTHS = [1, 3, 17, 64, 130, 257]


@pytest.mark.parametrize("width", WIDTHS)
def test_embed_mixes_table_rows_and_ready_embeddings(cpu, width):
    weight, ready = noise(131, width), noise(2, width, seed=1)
    table = cpu.matrix(weight)
    program = cpu.record(lambda ops: ops.embed(table), Capacity(6, 1, 16))
    rows = program(Batch([130, -2, 0, 64, -1, 63], [Span(0, 6, [[0]], True)], ready))
    expected = [weight[130], ready[1], weight[0], weight[64], ready[0], weight[63]]
    assert torch.equal(rows, torch.stack(expected))


@pytest.mark.parametrize("rows", ROWS)
def test_linear_matches_over_odd_shapes(cpu, reference, rows):
    for inputs in WIDTHS:
        for outputs, biased in (1, False), (63, True), (64, False), (201, True):
            bias = noise(outputs, seed=2) if biased else None
            compare(
                cpu, reference, linear(noise(outputs, inputs, seed=1), bias), noise(rows, inputs)
            )


def test_a_row_of_a_product_does_not_depend_on_its_batch(cpu):
    build, inputs = linear(noise(150, 333, seed=1)), noise(200, 333) / 3
    whole = run(cpu, build, inputs)
    for rows in ROWS:
        assert torch.equal(run(cpu, build, inputs[-rows:]), whole[-rows:])


@pytest.mark.parametrize("width", WIDTHS)
def test_norms_match(cpu, reference, width):
    for output in range(3):
        compare(cpu, reference, norms(width, output), noise(19, width))


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("spread", [1, 100])
def test_gated_activations_match(cpu, reference, width, spread):
    for activation in "silu", "gelu", ClampedSwiGLU(1.702, 7):
        build = plain(lambda ops, x, activation=activation: ops.gated(x, activation))
        compare(cpu, reference, build, noise(19, 2 * width) * spread)


@pytest.mark.parametrize("function", ["silu", "gelu", "sigmoid", "tanh", "signed_sqrt"])
def test_functions_match_from_tiny_to_huge_inputs_and_keep_nan(cpu, reference, function):
    sizes = torch.logspace(-9, 3, 500)
    x = torch.cat([-sizes, sizes, torch.tensor([0, torch.nan, 1])])[None]
    ours, theirs = (
        run(b, plain(lambda ops, x: ops.activate(x, function)), x) for b in (cpu, reference)
    )
    atol = 0 if function in ("tanh", "signed_sqrt") else 1e-6
    torch.testing.assert_close(ours, theirs, rtol=EXACT, atol=atol, equal_nan=True)


@pytest.mark.parametrize("sampled", [False, True])
def test_operations_take_views_of_all_rows_or_of_the_sampled_ones(cpu, reference, sampled):
    spans = [Span(0, 9, [[0]], 9), Span(0, 10, [[0]], 2)]

    def result(backend, operation):
        def forward(ops, x):
            x = ops.split(x, 2, 64)[1]
            _, x, y, _ = ops.split(ops.sampled_rows(x) if sampled else x, 3, 30, 30, 1)
            return operation(ops, x, y)

        return run(backend, plain(forward), noise(19, 66), spans)

    theirs = on_views(reference)
    for name, ours in on_views(cpu).items():
        assert_close(result(cpu, ours), result(reference, theirs[name]), EXACT)


def test_a_view_outlives_the_buffer_that_it_was_cut_from(cpu):
    def forward(ops, x):
        view = ops.split(ops.scale(x, 2), 1, 4)[1]
        ops.scale(x, 3)  # this would take the dropped buffer
        return view

    assert torch.equal(run(cpu, plain(forward), noise(3, 5)), noise(3, 5)[:, 1:] * 2)


@pytest.mark.parametrize("bits", [None, 8, 4])
@pytest.mark.parametrize("rows", [1, 100])
def test_each_head_goes_through_its_own_matrix_as_it_would_alone(cpu, rows, bits):
    weights = [noise(70, 130, seed=seed) for seed in range(3)]
    weights = [quantize(weight, bits, cpu.device) if bits else weight for weight in weights]
    x, stack = noise(rows, 3 * 130), cpu.stack(weights)
    apart = [run(cpu, linear(w), head) for w, head in zip(weights, x.chunk(3, 1), strict=True)]
    together = run(cpu, plain(lambda ops, x: ops.head_linear(x, stack)), x)
    assert torch.equal(together, torch.cat(apart, dim=1))


@pytest.mark.parametrize("embeddings", [None, noise(2, 12, seed=1)], ids=["left out", "given"])
def test_what_is_read_from_the_batch_matches(cpu, reference, embeddings):
    def result(backend):
        table, values = backend.matrix(noise(70, 5)), backend.constant(noise(40, seed=2))

        def forward(ops):
            parts = [
                ops.embed(table, 2.5, first_token=3),
                ops.embed(table, image_token=9),
                ops.embed(table, first_token=65, image_token=66),
                ops.input_features(5, 6),
                ops.token_column(9),
                ops.by_position(values),
            ]
            return ops.concat(parts)

        spans = [Span(37, 3, [], 0), Span(0, 3, [], 0)]
        program = backend.record(forward, Capacity(6, 2, 40))
        return program(Batch([69, -2, 0, 3, -1, 64], spans, embeddings))

    assert torch.equal(result(cpu), result(reference))


@pytest.mark.parametrize("positions", [(), [(5, 999_999, 0), (7, 7, 7), (0, 1, 123_456)]])
def test_rotations_are_accurate_at_a_million_positions(cpu, reference, positions):
    def result(backend):
        columns = 0.8 ** torch.arange(33), 1 + noise(33) / 8, torch.arange(33) % 3
        table = RopeTable(*map(backend.constant, columns))
        program = backend.record(lambda ops: ops.rotations(table), Capacity(3, 1, 2**20))
        return program(Batch([0] * 3, [Span(2**20 - 3, 3, [], 0)], rope_positions=positions))

    assert_close(result(cpu), result(reference), 1e-6)


@pytest.mark.parametrize(
    ("wanted", "expected"), [((1, 0, 1), [2, 8]), ((0, 0, 0), []), ((3, 1, 2), [0, 1, 2, 3, 7, 8])]
)
def test_sampled_rows_are_the_last_of_each_span(cpu, reference, wanted, expected):
    inputs = noise(9, 5)
    spans = [
        Span(0, length, [[0]], samples) for length, samples in zip((3, 1, 5), wanted, strict=True)
    ]
    for backend in cpu, reference:
        rows = run(backend, lambda _: lambda ops, x: ops.sampled_rows(x), inputs, spans)
        assert torch.equal(rows, inputs[expected])


@pytest.mark.parametrize("bits", [None, 8, 4])
@pytest.mark.parametrize("rows", [1, 200])
def test_experts_and_adapters_match(cpu, reference, rows, bits):
    assert_routes_match(cpu, reference, rows, bits, 0.03)  # activations are rounded


@pytest.mark.parametrize(
    ("experts", "routing"),
    [
        (512, Routing(10, True)),
        (3, Routing(3, False, scales=noise(3))),
        (21, Routing(2, False, "sigmoid")),
        (21, Routing(4, True, "sigmoid", noise(21) - 2, 7, 2, noise(21, seed=1))),
        (21, Routing(4, False, "softmax", None, 3, 1)),
    ],
)
def test_each_way_of_routing_matches(cpu, reference, experts, routing):
    logits = torch.randn(20, experts, generator=torch.Generator().manual_seed(0)) * 2
    ours, theirs = (routing_weights(backend, logits, routing) for backend in (cpu, reference))
    assert torch.equal(ours != 0, theirs != 0)
    assert_close(ours, theirs, EXACT)


@pytest.mark.parametrize("routing", [Routing(3, True), Routing(3, True, "sigmoid", None, 4, 2)])
def test_a_router_that_gives_nan_spoils_only_its_row(cpu, routing):
    logits = noise(3, 12)
    logits[0], logits[2, 5] = torch.nan, torch.nan
    assert routing_weights(cpu, logits, routing).isnan().any(1).tolist() == [True, False, True]


@pytest.mark.parametrize("activation", ["gelu", ClampedSwiGLU(1.702, 1.5)], ids=str)
def test_experts_with_biases_match_and_do_not_depend_on_their_batch(cpu, reference, activation):
    def build(backend):
        stacks = [
            backend.stack((noise(*shape, seed=i) / 8 for i in range(5)), noise(5, shape[0]))
            for shape in ((2 * 33, 70), (70, 33))
        ]
        return lambda ops, x: ops.experts(
            *ops.split(x, 70, 5), *stacks, Routing(2, True), activation
        )

    x = noise(50, 75)
    x[:, 70:] += torch.arange(5) / 1000  # no ties
    whole = run(cpu, build, x)
    assert_close(whole, run(reference, build, x), 1e-2)  # some variants round the activations
    assert torch.equal(run(cpu, build, x[-1:]), whole[-1:])
