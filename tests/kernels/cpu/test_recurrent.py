"""The operations that carry state: against the reference, and bit for bit against themselves."""

import pytest
import torch

from tercet_kernels.caches import KVSpec, StateSpec
from tests.kernels.cases import EXACT, assert_close, noise
from tests.kernels.cpu.sequences import Sequences

# These make pages of a few KB, and a state that starts inside one.
HYBRID = [KVSpec(3, 16), KVSpec(3, 16), StateSpec(50)]


def convolution(weights, dilation=1, biased=False, others=HYBRID):
    taps, width = weights.shape

    def build(backend, caches):
        constant = backend.constant(weights)
        bias = backend.constant(noise(width, seed=8)) if biased else None
        return lambda ops, x: ops.causal_conv(
            ops.split(x, 1, width)[1], constant, caches[-1], bias, dilation
        )

    state = StateSpec((taps - 1) * dilation * width)
    return Sequences([*others, state], build, 1 + width, [1, 40, 7])


def delta_rule(key_heads, heads, key_dim, value_dim, others=HYBRID):
    widths = key_heads * key_dim, key_heads * key_dim, heads * value_dim, 2 * heads

    def build(backend, caches):
        decay = backend.constant(torch.stack([noise(heads).exp() / 4, noise(heads, seed=1)]))
        return lambda ops, x: ops.gated_delta_rule(
            *ops.split(x, *widths), decay, caches[-1], key_heads
        )

    state = StateSpec(heads * key_dim * value_dim)
    return Sequences([*others, state], build, sum(widths), [1, 40, 7])


CASES = {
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
