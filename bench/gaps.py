"""How long one stream waits between tokens while a long prompt arrives, and what that costs."""

import argparse
import shlex
import statistics
from itertools import pairwise

import trio
from transformers import AutoTokenizer

from bench.common.contenders import open_contender
from bench.common.workloads import SAMPLING, Reply, random_words
from tests.support.launch import DEFAULT_MODEL, SERVE

_STREAM_TOKENS = 160
_SECONDS_BEFORE_PROMPT = 1


async def measure(options: argparse.Namespace, flags: list[str]) -> None:
    write = random_words(AutoTokenizer.from_pretrained(options.tokenizer or options.model))
    command = f"{shlex.join([*SERVE, options.model, *flags])} --port {{port}}"
    async with open_contender("tercet", command) as server:
        replies: dict[str, Reply] = {}

        async def ask(name: str, tokens_in: int, tokens_out: int, delay: float = 0) -> None:
            await trio.sleep(delay)
            asked = {"prompt": write(tokens_in), "max_tokens": tokens_out, "stream": True}
            replies[name] = await server.endpoint.complete(asked | SAMPLING | {"ignore_eos": True})

        def seconds(*names: str) -> float:
            chosen = [replies[name] for name in names]
            return max(each.arrivals[-1] for each in chosen) - min(each.sent for each in chosen)

        for _ in range(options.rounds):
            await ask("stream alone", 16, _STREAM_TOKENS)
            await ask("prompt alone", options.prompt, 1)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(ask, "stream", 16, _STREAM_TOKENS)
                nursery.start_soon(ask, "prompt", options.prompt, 1, _SECONDS_BEFORE_PROMPT)
            alone, beside = (
                [later - at for at, later in pairwise(replies[name].arrivals)]
                for name in ("stream alone", "stream")
            )
            usual, longest = statistics.median(alone), max(beside)
            print(
                f"usual gap {usual * 1e3:.0f} ms, longest {longest / usual:.1f} times that; "
                f"the prompt takes {seconds('prompt'):.2f} s, and alone "
                f"{seconds('prompt alone'):.2f} s; both take {seconds('stream', 'prompt'):.2f} s, "
                f"and in turn {seconds('stream alone') + seconds('prompt alone'):.2f} s",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags go to the server.")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokenizer", help="for a GGUF model: its transformers checkpoint")
    parser.add_argument("--prompt", type=int, default=2000, help="its tokens")
    parser.add_argument("--rounds", type=int, default=3)
    trio.run(measure, *parser.parse_known_args())


if __name__ == "__main__":
    main()
