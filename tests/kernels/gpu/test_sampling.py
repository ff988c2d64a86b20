"""The sampling kernels, against the reference."""

import math

import pytest
import torch

from tercet_kernels.gpu import transfers
from tercet_kernels.interface import (
    SamplingRow,
)
from tests.kernels.cases import (
    assert_picks_match,
    noise,
)


@pytest.mark.parametrize("dtype", ["float32"])
class TestSampling:
    @pytest.mark.parametrize(("rows", "vocabulary"), [(4, 1), (30, 15), (30, 1001), (12, 9001)])
    def test_picks_match(self, triton, reference, rows, vocabulary):
        assert_picks_match(triton, reference, rows, vocabulary)

    @pytest.mark.parametrize("spread", [0.01, 2, 9])
    def test_cutoffs_match_from_flat_logits_to_peaked_ones(self, triton, reference, spread):
        logits = noise(9001) * spread  # bfloat16's values, so many tie
        logits[200:230] += 2 * spread  # the best are in one segment
        cuts = [{"top_k": 40}, {"top_k": 500}, {"top_p": 0.9}, {"top_p": 0.5, "min_p": 0.3}, {}]
        rows = [SamplingRow(2**64 - 3**i, 1, **cut, logprobs=3) for i, cut in enumerate(cuts)]
        ours, theirs = (
            [
                sample.token_id
                for sample in each.sample(logits.repeat(5, 1).to(each.device), rows).wait()
            ]
            for each in (triton, reference)
        )
        assert ours == theirs

    @pytest.mark.parametrize(("cut", "rest"), [({"top_k": 2}, -3.0), ({}, -60.0)])
    def test_every_kept_token_can_be_drawn_from_any_segment(self, triton, reference, cut, rest):
        logits = torch.full((12, 4200), rest)
        logits[:, [10, 2100, 4199]] = torch.tensor([1.0, 1.25, 1])
        draws = [SamplingRow(seed << 31, temperature=1, **cut) for seed in range(12)]
        samples = triton.sample(logits.to(triton.device), draws).wait()
        assert samples == [
            s._replace(top_logprobs=()) for s in reference.sample(logits, draws).wait()
        ]
        assert {sample.token_id for sample in samples} == {10, 2100, 4199}  # ties at the cut stay

    def test_penalties_count_repeats_rightly(self, triton):
        logits = torch.tensor([[9.0, 5.5, 1.0]] * 4, device=triton.device)
        draws = [
            SamplingRow(repetition_penalty=1.5, prompt=(0, 0), output=[0, 0]),  # once: 6
            SamplingRow(presence_penalty=2, output=[0, 0]),  # once: 7
            SamplingRow(frequency_penalty=2, output=[0, 0]),  # twice: 5
            SamplingRow(bias={0: -math.inf, 2: 5}),
        ]
        assert [sample.token_id for sample in triton.sample(logits, draws).wait()] == [0, 0, 1, 2]

    @pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
    def test_only_the_row_that_is_not_finite_fails(self, triton, poison):
        logits = torch.tensor([[0.0, 90, 0]] * 3, device=triton.device)
        logits[1, 2] = poison
        samples = triton.sample(logits, [SamplingRow(temperature=1, top_p=0.5, logprobs=1)] * 3)
        assert [sample and sample.token_id for sample in samples.wait()] == [1, None, 1]
        assert samples.token_ids.tolist() == [1, 0, 1]

    def test_waiting_for_no_draws_still_waits_for_the_step(self, triton, monkeypatch):
        waits = []
        wait = transfers._Slot.wait
        samples = triton.sample(torch.zeros(1, 3, device=triton.device), [])
        monkeypatch.setattr(transfers._Slot, "wait", lambda slot: waits.append(wait(slot)))
        assert (samples.wait(), len(waits)) == ([], 1)
