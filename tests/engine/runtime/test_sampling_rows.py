"""The rows that plain decodes keep from step to step."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tercet_engine import Sampling
from tercet_engine.runtime.sampling_rows import DecodeRows, sampling_row
from tercet_engine.types.plan import DecodeBatch, Request, TokenView
from tercet_engine.types.sampling import TokenRules
from tercet_kernels.reference.sampling import _noise

CASES = {
    "plain": ({"temperature": 0.7, "top_k": 5, "logit_bias": {3: 1.5}}, None),
    "penalized": ({"repetition_penalty": 1.1, "frequency_penalty": 0.5}, None),
    "a window": ({"repetition_penalty": 1.1, "repeat_last_n": 6}, None),
    "min_tokens": ({"min_tokens": 9, "presence_penalty": 1}, None),
    "fixed rules": ({}, TokenRules(biases={2: -1.0}, begin_suppress_tokens=[4])),
    "no repeats": ({}, TokenRules(no_repeat_ngram_size=2)),
    "sequences": ({}, TokenRules(sequence_biases={(1, 2): -3.0})),
}


def request_with(settings, rules=None):
    sampling = Sampling(**settings)
    return Request(7, (1, 2, 3), 999, frozenset([0]), sampling, 2**52 - 5, 0, token_rules=rules)


@pytest.mark.parametrize("case", CASES)
def test_a_kept_row_equals_a_new_one_after_overlap_rollbacks_and_drafts(case):
    request, kept, output, pick = request_with(*CASES[case]), DecodeRows(), [1], random.Random(0)
    for _ in range(200):
        pending = pick.choices(range(5), k=pick.randrange(2))  # from a step that is in flight
        start = len(request.prompt) + len(output) + len(pending) - 1
        token_id = None if pending else output[-1]
        batch = DecodeBatch([request], [output], [start], [token_id], [()], [()], [()])
        [row] = kept.of(batch, lambda chunk, pending=pending: chunk.output.followed_by(*pending))
        expected = sampling_row(request, TokenView(output + pending, len(output) + len(pending)))
        assert replace(row, output=[*row.output]) == replace(expected, output=[*expected.output])
        if pick.random() < 0.7:  # or both steps are rolled back
            output += pending + pick.choices(range(5), k=pick.choice([0, 1, 4]))


def test_a_rollback_to_before_min_tokens_bans_the_end_again():
    request, kept, output = request_with({"min_tokens": 3}), DecodeRows(), [1, 1]
    for start, token_id, bans in (5, None, False), (4, 1, True):
        batch = DecodeBatch([request], [output], [start], [token_id], [()], [()], [()])
        [row] = kept.of(batch, lambda c: c.output.followed_by(*[1] * c.has_placeholder))
        assert (0 in row.bias) == bans


def test_the_noise_at_one_position_says_nothing_of_the_next():
    request = request_with({"temperature": 1})
    seeds = [sampling_row(request, TokenView([], position)).seed for position in range(6401)]
    winners = np.array([int(_noise(seed, 8).argmin()) for seed in seeds])
    pairs = np.bincount(winners[:-1] * 8 + winners[1:], minlength=64)
    assert ((pairs - 100) ** 2 / 100).sum() < 103.4  # one chance in 1,000, at 63 degrees of freedom
