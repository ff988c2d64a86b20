"""Two models on one GPU. With no GPU, `tests/kernels/test_capture.py` checks the order of calls."""

import trio

from tercet_engine import open_engine, release_memory
from tests.helpers import complete


async def test_a_model_replies_alike_while_others_load_and_unload(tiny, device):
    options = {"backend": "triton", "device": device, "kv_cache_tokens": 256, "max_running": 2}
    sampling = {"temperature": 0, "max_tokens": 1 if device == "cpu" else 64, "ignore_eos": True}

    async def load_and_unload():
        for _ in range(1 if device == "cpu" else 4):
            async with open_engine(tiny, **options) as other:
                assert (await complete(other, "a", **sampling)).token_ids == expected
            await trio.to_thread.run_sync(release_memory)

    async with open_engine(tiny, **options) as engine:
        expected = (await complete(engine, "a", **sampling)).token_ids
        async with trio.open_nursery() as loads:
            loads.start_soon(load_and_unload)
            if device != "cpu":  # the interpreter has global state, so it steps one model at a time
                loads.start_soon(load_and_unload)
            while device != "cpu" and loads.child_tasks:
                assert (await complete(engine, "a", **sampling)).token_ids == expected
