"""Reports the KV cache that one long request holds, against what full attention would hold."""

import argparse
import random
import tempfile
from pathlib import Path

import trio

from tercet_engine import Sampling, open_engine
from tests.support.shapes import SHAPES, write_shape

# The cache depends on none of these, and at full width the prompt takes many minutes on a CPU.
_THIN = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 1}
_REPLY_TOKENS = 256  # enough that the request is still running when its blocks are counted


async def measure(model: str | Path, tokens: int) -> None:
    capacity, peak = tokens + _REPLY_TOKENS, 0
    prompt = random.Random(0).choices(range(256), k=tokens)
    sampling = Sampling(max_tokens=_REPLY_TOKENS, ignore_eos=True)

    async def watch_peak() -> None:
        nonlocal peak
        while True:
            peak = max(peak, engine.statistics().blocks_held)
            await trio.sleep(0.01)

    async with (
        open_engine(model, kv_cache_tokens=capacity) as engine,
        engine.generate(prompt, sampling) as stream,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(watch_peak)
        await anext(stream)
        statistics = engine.statistics()
        nursery.cancel_scope.cancel()
    # The pool has room for `capacity` tokens in every layer.
    full, held = statistics.blocks_total * tokens / capacity, statistics.blocks_held
    print(f"at {tokens} tokens, full attention would hold {full:.0f} blocks")
    print(f"held while decoding: {held} blocks, {held / full:.1%}")
    print(f"the most seen, prefill included: {max(peak, held) / full:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="by default, a thin model with Gemma 3 1B's cache")
    parser.add_argument("--tokens", type=int, default=32_000)
    options = parser.parse_args()
    print(options.model or "Gemma 3 1B's layers, windows and KV heads, in a thinner model")
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or write_shape(Path(folder), SHAPES["gemma3-1b"] | _THIN)
        trio.run(measure, model, options.tokens)


if __name__ == "__main__":
    main()
