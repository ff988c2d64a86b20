"""`--kv-cache-dtype int8` on each cpu variant: against the reference, and against itself."""

import pytest
import torch

from tercet_kernels.caches import KVSpec, LatentSpec
from tercet_kernels.cpu.backend import CpuBackend
from tercet_kernels.interface import BackendError
from tests.kernels.cases import Attention, assert_close
from tests.kernels.cpu import test_attention
from tests.kernels.sequences import kv

INT8 = 0.03  # a key or a value is within 0.4% of its head's largest


@pytest.fixture(scope="module")
def int8(cpu):
    return CpuBackend(cpu.name, 3, int8_kv=True)


def assert_matches_whatever_the_chunks(name, reference, case):
    whole = case.run(CpuBackend(name, 1, int8_kv=True), [600], fill=0)
    assert_close(whole, case.run(reference, [600]), INT8)
    assert torch.equal(case.run(CpuBackend(name, 3, int8_kv=True), [1, 37, 1, 2, 5, 64]), whole)


@pytest.mark.parametrize("name", [name for name in test_attention.CASES if "latent" not in name])
def test_each_kind_matches_whatever_the_chunks_threads_and_old_bits(cpu, reference, name):
    assert_matches_whatever_the_chunks(cpu.name, reference, test_attention.CASES[name]())


@pytest.mark.parametrize("heads", test_attention.HEADS)
def test_each_shape_of_head_matches(int8, reference, heads):
    case = Attention(*heads, lengths=[17, 140])
    assert_close(case.run(int8, [9, 71]), case.run(reference, [140] * 2), INT8)


def test_it_is_the_same_when_sequences_share_blocks(int8):
    test_attention.test_attention_is_the_same_when_sequences_share_blocks(int8, [1, 9, 2, 1, 40])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("column", [-1, -17], ids=["value", "key"])
def test_a_bad_value_reaches_only_the_rows_that_attend_to_it(int8, column, poison):
    test_attention.test_a_bad_value_reaches_only_the_rows_that_attend_to_it(
        int8, lambda: kv(2, 1, 16, [60], window=20), column, 41, poison
    )


def test_a_keys_outlier_does_not_round_the_rest_of_it_away(int8, reference):
    case = Attention(1, 1, 128, lengths=[200])
    case.frequencies = torch.zeros(64)
    case.inputs[0][:, 5], case.inputs[0][:, 128 + 5] = 0, 100  # no query looks at it
    error = case.run(int8, [200]) - case.run(reference, [200])
    assert error.square().mean().sqrt() < 0.01  # unrotated, the step would be 0.8, and this 0.04


def test_the_largest_sums_do_not_overflow(int8, reference):
    case = Attention(1, 1, 574, lengths=[128])  # only pairs are rotated
    case.frequencies = torch.zeros(287)
    case.inputs[0][:] = 1
    case.inputs[0][:, 1 : 2 * 574 : 2] = 0
    case.inputs[0][::2, 574:] *= -1
    assert_close(case.run(int8, [128]), case.run(reference, [128]), 1e-3)


def test_a_block_takes_about_half_the_memory(cpu, int8):
    sizes = [backend.cache_layout([KVSpec(5, 64)]).block_bytes for backend in (cpu, int8)]
    assert sizes == [16 * 5 * 2 * 64 * 2, 16 * 5 * 2 * (64 + 4)]


def test_latent_attention_is_refused(int8):
    with pytest.raises(BackendError, match="int8 is not supported for latent attention"):
        int8.cache_layout([LatentSpec(576, 512)])
