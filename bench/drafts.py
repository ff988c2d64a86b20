"""Measures the speedup from `--draft-model` on code and prose, whose tokens must not change."""

import time
from typing import Annotated

import trio
from typer import Option

from bench.common import cli
from tercet_engine import Chat, Engine, Sampling, open_engine

TASKS = {
    "code": [
        "Write a Python function that merges two sorted lists into one sorted list.",
        "Write a Python class for an LRU cache, with get and put methods.",
        "Write a JavaScript function that counts the words in a string.",
    ],
    "prose": ["Why do the seasons change?", "Tell a short story about a lighthouse keeper."],
}
Task = cli.one_of(TASKS)


async def reply(engine: Engine, task: str, sampling: Sampling) -> tuple[list[int], float]:
    began = time.perf_counter()
    async with engine.generate(Chat([{"role": "user", "content": task}]), sampling) as stream:
        tokens = [token async for piece in stream for token in piece.token_ids]
    return tokens, time.perf_counter() - began


async def measure(model: str, draft_model: str, kinds: list[str], sampling: Sampling) -> None:
    async with (
        open_engine(model) as plain,
        open_engine(model, draft_model=draft_model) as drafted,
    ):
        for kind in kinds:
            before, count, without, with_drafts = drafted.statistics(), 0, 0.0, 0.0
            for task in TASKS[kind]:
                expected, plain_seconds = await reply(plain, task, sampling)
                tokens, seconds = await reply(drafted, task, sampling)
                if tokens != expected:
                    raise SystemExit(f"the draft model changed the reply to: {task}")
                count, without = count + len(tokens), without + plain_seconds
                with_drafts += seconds
            after = drafted.statistics()
            print(
                f"{kind}: {count / with_drafts:.1f} tokens/s against {count / without:.1f}, "
                f"{without / with_drafts:.2f}x; {after.accepted_tokens - before.accepted_tokens} "
                f"of {after.drafted_tokens - before.drafted_tokens} drafts accepted",
                flush=True,
            )


def main(
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    draft_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    tasks: list[Task] = tuple(Task),
    temperature: float = 0,
    tokens: Annotated[int, Option(min=1, help="The most in a reply.")] = 128,
) -> None:
    sampling = Sampling(temperature=temperature, seed=0, max_tokens=tokens)
    trio.run(measure, model, draft_model, tasks, sampling)


if __name__ == "__main__":
    cli.run(main)
