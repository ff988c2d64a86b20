"""The operations that carry state: against the reference, and bit for bit against themselves."""

import pytest
import torch

from tests.kernels.cases import EXACT, assert_close, noise
from tests.kernels.sequences import convolution, delta_rule, scan

CASES = {
    "Mamba-2": lambda: scan(2, 6, 20, 37),
    "convolution": lambda: convolution(noise(4, 1100)),
    "dilated convolution": lambda: convolution(noise(3, 19), dilation=3, biased=True),
    "convolution of one tap": lambda: convolution(noise(1, 3), biased=True),
    "convolution with no attention": lambda: convolution(noise(3, 3), others=[]),
    "delta rule": lambda: delta_rule(1, 2, 128, 128),
    "odd delta rule": lambda: delta_rule(2, 6, 7, 37),
    "delta rule with no attention": lambda: delta_rule(3, 3, 1, 1, others=[]),
}


@pytest.mark.parametrize("name", CASES)
def test_each_matches_whatever_the_chunks_threads_and_drafts(cpu, alone, reference, name):
    case = CASES[name]()
    whole = case.run(alone, [40], fill=0)
    assert_close(whole, case.run(reference, [40]), EXACT)
    assert torch.equal(case.run(cpu, [1, 2, 13]), whole)
    assert torch.equal(case.run(cpu, [3, 1, 8], drafts=2), whole)


@pytest.mark.parametrize("name", CASES)
def test_the_reference_carries_its_state_from_step_to_step(reference, name):
    case = CASES[name]()
    assert_close(case.run(reference, [3, 1, 8], drafts=2), case.run(reference, [40]), EXACT)


def test_a_one_hot_convolution_shifts_large_integers_exactly(cpu):
    case = convolution(torch.eye(3))
    ids = 2**24 - torch.arange(40.0)
    case.inputs = [ids[:, None].repeat(1, 4)]
    shifted = [torch.cat([torch.zeros(by), ids[: 40 - by]]) for by in (2, 1, 0)]
    assert torch.equal(case.run(cpu, [1, 5]), torch.stack(shifted, dim=1))
