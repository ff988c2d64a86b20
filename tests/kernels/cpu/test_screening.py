"""A screened LM head gives the token that the whole head gives."""

import random

import pytest
import torch

from tercet_kernels.interface import SamplingRow
from tests.kernels.cases import noise, plain, run
from tests.kernels.cpu.test_compression import backend_of, spread_out

VOCABULARY, HIDDEN = 6001, 200


def near_ties():
    """Hundreds of tokens differ by less than int8 can tell, and some not at all."""
    weight, x = noise(VOCABULARY, HIDDEN) / 8, noise(4, HIDDEN, seed=1) / 3
    weight[::19] = x[0] * (1 + noise(len(weight[::19]), HIDDEN, seed=2) / 256)
    weight[[5, 3000, 6000]] = x[1]
    return weight, x


def errors_that_all_add_up():
    """The winner's weights all round down in int8, and those of 400 others all round up."""
    weight, x = noise(VOCABULARY, HIDDEN) / 8, torch.ones(4, HIDDEN)
    weight[::15], weight[77] = 40.75, 41.5
    weight[::15, 1::4] = 43.0
    weight[::15, ::32] = weight[77, ::32] = 126  # so that a step is 1
    weight[77, 1::2] = 41.25
    return weight, x


def outliers():
    """In int8, the activations beside an outlier are all 0. Yet they choose the token."""
    weight, x = noise(VOCABULARY, HIDDEN) / 8, noise(4, HIDDEN, seed=1) / 3
    weight[:, ::32], x[:, ::32] = 0, 3000
    return weight, x


CASES = {
    "usual": lambda: (noise(VOCABULARY, HIDDEN) / 8, noise(4, HIDDEN, seed=1) / 3),
    "near ties": near_ties,
    "errors that all add up": errors_that_all_add_up,
    "outliers": outliers,
    "all sizes": lambda: (spread_out(VOCABULARY, HIDDEN), spread_out(4, HIDDEN).float()),
    "tiny weights": lambda: (noise(VOCABULARY, HIDDEN) * 1e-25, noise(4, HIDDEN, seed=1) / 3),
    "tiny activations": lambda: (noise(VOCABULARY, HIDDEN), noise(4, HIDDEN, seed=1) * 1e-31),
    "all equal": lambda: (noise(VOCABULARY, HIDDEN), torch.zeros(4, HIDDEN)),
}


def head_of(cpu, weight):
    """A function from activations, and how many logits matter, to logits."""
    backend = backend_of(cpu.name, 3)
    head = backend.lm_head(backend.matrix(weight), lambda make: make())
    build = plain(lambda ops, x: ops.linear(x, head))
    return lambda x, top: run(backend, build, x, top_logits=top)


@pytest.mark.parametrize("name", CASES)
def test_the_highest_logits_are_the_whole_heads(cpu, name):
    weight, x = CASES[name]()
    logits = head_of(cpu, weight)
    whole = logits(x, 0)
    for rows, top in (1, 1), (4, 1), (1, 20), (3, 7):
        screened, expected = logits(x[:rows], top), whole[:rows]
        matters = expected >= expected.topk(top).values[:, -1:]
        assert torch.equal(screened[matters], expected[matters])
        assert (screened <= expected).all()


def test_most_of_a_usual_head_is_not_read(cpu):
    weight, x = CASES["usual"]()
    logits = head_of(cpu, weight)
    assert (logits(x[:1], 5) == logits(x[:1], 0)).float().mean() < 0.1


@pytest.mark.parametrize("name", ["usual", "near ties"])
def test_the_sampled_token_is_the_whole_heads(cpu, name):
    (weight, x), pick = CASES[name](), random.Random(0)
    logits = head_of(cpu, weight)
    screened, whole = logits(x, 20).repeat(100, 1), logits(x, 0).repeat(100, 1)
    rows = [
        SamplingRow(
            seed=pick.getrandbits(64),
            temperature=pick.choice([0, 1e-4, 0.7, 2, 1e6]),
            top_k=pick.randint(1, 20),
            top_p=pick.choice([1, 0.95, 0.5]),
            min_p=pick.choice([0, 0.1]),
        )
        for _ in whole
    ]
    assert cpu.sample(screened, rows).wait() == cpu.sample(whole, rows).wait()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_is_not_screened_away(cpu, bad):
    weight, x = CASES["usual"]()
    x[1, 7] = bad
    assert head_of(cpu, weight)(x, 1).isfinite().all(1).tolist() == [True, False, True, True]
    weight[4000, 3] = -bad
    assert not head_of(cpu, weight)(x[:1], 1).isfinite().all()
