import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from tercet_kernels.interface import SamplingRow
from tests.kernels.cases import assert_picks_match

LOGITS = torch.tensor([0.1, 0.4, 0.2, 0.05, 0.25]).log()
COUNT = 150_000  # so that a share's standard deviation is at most 0.0013


@pytest.fixture
def backends(cpu, reference):
    return cpu, reference


def picks(backend, draw, logits=LOGITS, count=200):
    """The tokens for so many seeds."""
    pick = random.Random(0)
    draws = [replace(draw, seed=pick.getrandbits(64)) for _ in range(count)]
    return [sample.token_id for sample in backend.sample(logits.repeat(count, 1), draws).wait()]


@pytest.mark.parametrize(
    ("draw", "weights"),
    [
        (SamplingRow(), [0, 1, 0, 0, 0]),
        (SamplingRow(temperature=1), [10, 40, 20, 5, 25]),
        (SamplingRow(temperature=0.5), [100, 1600, 400, 25, 625]),
        (SamplingRow(temperature=1, top_k=2), [0, 40, 0, 0, 25]),
        (SamplingRow(temperature=1, top_k=99), [10, 40, 20, 5, 25]),
        (SamplingRow(temperature=1, top_p=0.7), [0, 40, 20, 0, 25]),
        (SamplingRow(temperature=1, top_k=3, top_p=0.7), [0, 40, 0, 0, 25]),
        (SamplingRow(temperature=1, min_p=0.2), [10, 40, 20, 0, 25]),
        (SamplingRow(temperature=1, bias={1: -math.inf, 3: math.log(4)}), [10, 0, 20, 20, 25]),
        (SamplingRow(temperature=1, mask=np.int32([0b10101]), bias={1: 99}), [10, 0, 20, 0, 25]),
        (SamplingRow(temperature=1, mask=np.int32([0b01001]), top_k=3), [10, 0, 0, 5, 0]),
        (
            SamplingRow(temperature=1, repetition_penalty=2, prompt=[1], output=[2, 2]),
            [10, 16, 4, 5, 25],
        ),
        (
            SamplingRow(temperature=1, presence_penalty=math.log(2), output=[1, 1]),
            [10, 20, 20, 5, 25],
        ),
        (
            SamplingRow(temperature=1, frequency_penalty=math.log(2), output=[1, 1]),
            [10, 10, 20, 5, 25],
        ),
    ],
)
def test_tokens_are_picked_in_the_right_proportions(cpu, reference, draw, weights):
    tokens = picks(cpu, draw, count=COUNT)
    expected = [weight / sum(weights) for weight in weights]
    assert (np.bincount(tokens, minlength=5) / COUNT).tolist() == pytest.approx(expected, abs=4e-3)
    assert {*tokens} == {token for token, weight in enumerate(weights) if weight}
    assert picks(reference, draw) == tokens[:200]


def test_a_long_tail_gets_its_share(cpu):
    weights = 1 / torch.arange(1.0, 2001) ** 1.2
    tokens = picks(cpu, SamplingRow(temperature=1), weights.log(), 20_000)
    edges = [0, 1, 2, 4, 16, 64, 256, 1024, 2000]
    expected = np.add.reduceat(weights.numpy(), edges[:-1]) / float(weights.sum()) * len(tokens)
    chi_squared = ((np.histogram(tokens, edges)[0] - expected) ** 2 / expected).sum()
    assert chi_squared < 24.3  # one chance in 1,000, with 7 degrees of freedom


def test_like_distributions_draw_the_same_token_from_one_seed(cpu):
    """From a cumulative distribution, one token more at the start would shift nearly all draws."""
    logits = torch.zeros(50)
    ours = picks(cpu, SamplingRow(temperature=1), logits)
    theirs = picks(cpu, SamplingRow(temperature=1, bias={0: math.log(4)}), logits)
    assert all(its in (own, 0) for own, its in zip(ours, theirs, strict=True))
    assert len({*ours}) > 40


@pytest.mark.parametrize("vocabulary", [1, 15, 1001, 49152])
def test_cpu_picks_what_the_reference_picks(cpu, reference, vocabulary):
    assert_picks_match(cpu, reference, 40, vocabulary)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_only_the_row_that_is_not_finite_fails(backends, poison):
    for backend in backends:
        logits = LOGITS.repeat(3, 1)
        logits[1, 3] = poison
        first, second, third = backend.sample(logits, [SamplingRow()] * 3).wait()
        assert (first.token_id, second, third.token_id) == (1, None, 1)
