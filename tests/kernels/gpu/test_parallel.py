"""The triton backend in workers: over NCCL where there are two GPUs, or over gloo with none."""

from functools import partial

import pytest
import torch

from tercet_engine import open_engine
from tests.helpers import complete, together


async def logprobs(model, **options):
    async with open_engine(model, backend="triton", dtype="float32", **options) as engine:
        ask = partial(complete, engine, temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
        replies = await together(partial(ask, "the quick brown fox"), partial(ask, "a"))
    return [token.logprob for reply in replies for token in reply.logprobs]


@pytest.mark.parametrize("workers", [{"isolate": True}, {"tp": 2}], ids=["isolate", "tp 2"])
async def test_workers_match_one_process(tiny, device, workers, request):
    if device == "cpu":  # CUDA may not survive a fork
        request.getfixturevalue("forked_workers")
    if device == "cuda" and torch.cuda.device_count() < workers.get("tp", 1):
        pytest.skip("NCCL needs two GPUs")
    sizes = {"device": device, "kv_cache_tokens": 256, "max_running": 2, "step_tokens": 32}
    expected = await logprobs(tiny, **sizes)
    assert await logprobs(tiny, **sizes, **workers) == pytest.approx(expected, abs=2e-3)
