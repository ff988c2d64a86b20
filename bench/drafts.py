"""The speedup from `--draft-model`, on code and on prose. The tokens must be the same."""

import argparse
import time

import trio

from tercet_engine import Chat, Engine, Sampling, open_engine

TASKS = {
    "code": [
        "Write a Python function that merges two sorted lists into one sorted list.",
        "Write a Python class for an LRU cache, with get and put methods.",
        "Write a JavaScript function that counts the words in a string.",
    ],
    "prose": ["Why do the seasons change?", "Tell a short story about a lighthouse keeper."],
}


async def reply(engine: Engine, task: str, sampling: Sampling) -> tuple[list[int], float]:
    began = time.perf_counter()
    async with engine.generate(Chat([{"role": "user", "content": task}]), sampling) as stream:
        tokens = [token async for piece in stream for token in piece.token_ids]
    return tokens, time.perf_counter() - began


async def measure(options: argparse.Namespace) -> None:
    sampling = Sampling(temperature=options.temperature, seed=0, max_tokens=options.tokens)
    async with (
        open_engine(options.model) as plain,
        open_engine(options.model, draft_model=options.draft_model) as drafted,
    ):
        for kind in options.tasks:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--tokens", type=int, default=128, help="the most in a reply")
    trio.run(measure, parser.parse_args())


if __name__ == "__main__":
    main()
