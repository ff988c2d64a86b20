"""Two ways in which inference servers have failed in the field, replayed with default flags."""

import json
import random

import psutil
import pytest
import trio

from tests.forking import launch
from tests.helpers import together, until
from tests.server.harness import answer, chat, endless
from tests.support.client import idle, metrics_reach, open_request
from tests.support.launch import SERVE
from tests.support.tiny_model import write_tiny_model
from tests.support.transports import CHAT


@pytest.fixture(scope="module")
def fine_tune(tmp_path_factory):
    """Its configs name one end token, and its template ends a turn with another."""
    model = write_tiny_model(tmp_path_factory.mktemp("fine-tune"), eos_token_id=0)
    config = model / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token": "<|endoftext|>"}))
    with launch([*SERVE, model]) as server:
        yield server


async def test_streaming_clients_that_keep_hanging_up_leave_the_server_as_it_was(fine_tune):
    process, pick = psutil.Process(fine_tune.process.pid), random.Random(0)
    descriptors = process.num_fds()
    before = await answer(fine_tune.port, chat())

    async def load_tool():
        for _ in range(60):
            with trio.move_on_after(pick.random() * 0.1):
                async with open_request(fine_tune.port, CHAT, endless(stream=True)) as response:
                    async for _ in response:
                        pass

    await together(*[load_tool] * 10)
    await metrics_reach(fine_tune.port, idle)
    assert await answer(fine_tune.port, chat()) == before
    await until(lambda: process.num_fds() <= descriptors)
    assert "Traceback" not in fine_tune.output


async def test_fifty_uncapped_requests_to_a_fine_tune_all_end_soon(fine_tune):
    async def request(seed):
        # It never picks the configs' end token, and one reply in ten repeats a token forever.
        bias = {"0": -100, "70": 100} if seed % 10 == 0 else {"0": -100, "2": 3}
        body = chat(seed=seed, max_tokens=None, ignore_eos=None, logit_bias=bias)
        [choice], _ = await answer(fine_tune.port, body | {"return_token_ids": True})
        assert len(choice["token_ids"]) <= 512
        return choice["stop_reason"] or choice["finish_reason"]

    endings = await together(*(lambda seed=seed: request(seed) for seed in range(50)))
    assert endings == ["repetition", *["stop"] * 9] * 5
