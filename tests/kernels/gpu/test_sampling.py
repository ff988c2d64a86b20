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
        rows = [SamplingRow(0.13 + i / 6, 1, **cut, logprobs=3) for i, cut in enumerate(cuts)]
        ours, theirs = (
            [
                sample.token_id
                for sample in each.sample(logits.repeat(5, 1).to(each.device), rows).wait()
            ]
            for each in (triton, reference)
        )
        assert ours == theirs

    def test_the_ends_of_the_range_pick_the_first_and_last_tokens_that_were_kept(self, triton):
        logits = torch.full((9000,), -3.0)
        logits[[10, 4500, 8800]] = torch.tensor([1.0, 2, 1])
        draws = [SamplingRow(uniform, temperature=1, top_k=2) for uniform in (0, 0.5, 1 - 2**-52)]
        samples = triton.sample(logits.repeat(3, 1).to(triton.device), draws).wait()
        assert [sample.token_id for sample in samples] == [10, 4500, 8800]  # ties at the cut stay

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
        samples = triton.sample(
            logits, [SamplingRow(0.5, temperature=1, top_p=0.5, logprobs=1)] * 3
        )
        assert [sample and sample.token_id for sample in samples.wait()] == [1, None, 1]
        assert samples.token_ids.tolist() == [1, 0, 1]

    def test_waiting_for_no_draws_still_waits_for_the_step(self, triton, monkeypatch):
        waits = []
        wait = transfers._Slot.wait
        samples = triton.sample(torch.zeros(1, 3, device=triton.device), [])
        monkeypatch.setattr(transfers._Slot, "wait", lambda slot: waits.append(wait(slot)))
        assert (samples.wait(), len(waits)) == ([], 1)
