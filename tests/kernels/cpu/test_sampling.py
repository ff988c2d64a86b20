import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from tercet_kernels.interface import SamplingRow
from tests.kernels.cases import assert_picks_match

LOGITS = torch.tensor([0.1, 0.4, 0.2, 0.05, 0.25]).log()


@pytest.fixture
def backends(cpu, reference):
    return cpu, reference


def shares(backend, draw, logits=LOGITS, count=400):
    """How often each token is picked, as `uniform` sweeps its range."""
    draws = [replace(draw, uniform=(i + 0.5) / count) for i in range(count)]
    picks = Counter(s.token_id for s in backend.sample(logits.repeat(count, 1), draws).wait())
    return [picks[token] / count for token in range(len(logits))]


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
def test_tokens_are_picked_in_the_right_proportions(backends, draw, weights):
    for backend in backends:
        assert shares(backend, draw) == pytest.approx([w / sum(weights) for w in weights], abs=4e-3)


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
