"""Measures the gaps between one stream's tokens while a long prompt arrives."""

import statistics
from itertools import pairwise
from typing import Annotated

import trio
from transformers import AutoTokenizer
from typer import Option

from bench.common import cli
from bench.common.completions import Endpoint
from bench.common.workloads import SAMPLING, WARM_UP, Reply, Writer, random_words
from tests.support.launch import DEFAULT_MODEL, SERVE, launch

_STREAM_TOKENS = 160
_SECONDS_BEFORE_PROMPT = 1


async def measure(endpoint: Endpoint, write: Writer, prompt: int, rounds: int) -> None:
    replies: dict[str, Reply] = {}

    async def ask(name: str, tokens_in: int, tokens_out: int, delay: float = 0) -> None:
        await trio.sleep(delay)
        asked = {"prompt": write(tokens_in), "max_tokens": tokens_out, "stream": True}
        replies[name] = await endpoint.complete(asked | SAMPLING | {"ignore_eos": True})

    def seconds(*names: str) -> float:
        chosen = [replies[name] for name in names]
        return max(each.arrivals[-1] for each in chosen) - min(each.sent for each in chosen)

    await WARM_UP.run(endpoint.complete, write)
    for _ in range(rounds):
        await ask("stream alone", 16, _STREAM_TOKENS)
        await ask("prompt alone", prompt, 1)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask, "stream", 16, _STREAM_TOKENS)
            nursery.start_soon(ask, "prompt", prompt, 1, _SECONDS_BEFORE_PROMPT)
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


def main(
    flags: cli.ServerFlags = None,
    model: str = DEFAULT_MODEL,
    tokenizer: Annotated[str, Option(help="For a GGUF model: its transformers checkpoint.")] = "",
    prompt: Annotated[int, Option(min=1, help="Its length in tokens.")] = 2000,
    rounds: cli.Rounds = 3,
) -> None:
    write = random_words(AutoTokenizer.from_pretrained(tokenizer or model))
    with launch([*SERVE, model, *(flags or ())]) as server:
        trio.run(measure, Endpoint(server.port), write, prompt, rounds)


if __name__ == "__main__":
    cli.run(main, server_flags=True)
