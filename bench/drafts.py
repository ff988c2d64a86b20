"""Measures speculative decoding on real work, against `--speculate off` and other servers.

Each request has a new cache salt, so neither its prompt nor its drafts come from an earlier one.
Tercet's replies must not change. Other flags, like `--draft-model`, go to the server that drafts.
"""

import shlex
import sys
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from operator import truediv
from statistics import median
from typing import Annotated, Any

import trio
from transformers import AutoTokenizer
from typer import Option

from bench.common import cli
from bench.common.contenders import Contender, ContenderError, open_contender
from bench.common.draft_tasks import TASKS, Ask
from bench.common.workloads import Reply
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tests.support.launch import DEFAULT_MODEL, SERVE

_SAMPLING = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0}
Task = cli.one_of(TASKS)


def body_of(ask: Ask, tokenizer: Any, most_tokens: int) -> dict[str, Any]:
    messages = [{"role": "user", "content": ask.message}]
    chat = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    body = {"prompt": chat + ask.begins, "max_tokens": min(ask.max_tokens, most_tokens)}
    return body | _SAMPLING | ({"json_schema": ask.schema} if ask.schema else {})


def speeds_of(replies: Sequence[Reply]) -> tuple[float, float]:
    """Tokens per second: after the first token, and over the whole request."""
    tokens = sum(reply.tokens for reply in replies)
    decode = sum(reply.arrivals[-1] - reply.arrivals[0] for reply in replies)
    whole = sum(reply.arrivals[-1] - reply.sent for reply in replies)
    return (tokens - len(replies)) / decode, tokens / whole


async def compare(
    servers: Sequence[Contender], task: str, bodies: Sequence[Mapping[str, Any]], rounds: int
) -> None:
    """The servers take turns at each request, and each round has its own seed."""
    speeds = defaultdict(list)
    for seed in range(rounds):
        replies = defaultdict(list)
        for body in bodies:
            for server in servers:
                fresh = {"seed": seed, "cache_salt": uuid.uuid4().hex, "cache_prompt": False}
                reply = await server.endpoint.complete({**body, **fresh, "stream": True})
                replies[server.name].append(reply)
            if replies["off"][-1].text != replies["drafts"][-1].text:
                raise ContenderError(f"drafts changed a reply in {task}, with seed {seed}")
        for name, its in replies.items():
            speeds[name].append(speeds_of(its))
    plain_decode, plain_whole = zip(*speeds["off"], strict=True)
    for name, its in speeds.items():
        decode, whole = zip(*its, strict=True)
        print(
            f"{task}, {name}: {median(decode):.1f} tokens/s, "
            f"{median(map(truediv, decode, plain_decode)):.2f}x; "
            f"with its prefill, {median(map(truediv, whole, plain_whole)):.2f}x",
            flush=True,
        )


async def measure(
    sources: Mapping[str, str], bodies: Mapping[str, Sequence[Mapping[str, Any]]], rounds: int
) -> None:
    async with AsyncExitStack() as stack:
        servers = [await stack.enter_async_context(open_contender(*s)) for s in sources.items()]
        for task, its in bodies.items():
            await compare(servers, task, its, rounds)


def main(
    flags: cli.ServerFlags = None,
    model: str = DEFAULT_MODEL,
    tasks: list[Task] = tuple(Task),
    peer: Annotated[list[str] | None, Option(metavar="NAME=URL|COMMAND")] = None,
    rounds: cli.Rounds = 3,
    tokens: Annotated[int, Option(min=2, help="The most in a reply.")] = 240,
) -> None:
    serve = f"{shlex.join([*SERVE, model])} --port {{port}}"
    sources = {"off": f"{serve} --speculate off", "drafts": f"{serve} {shlex.join(flags or ())}"}
    sources |= dict(each.partition("=")[::2] for each in peer or ())
    tokenizer = AutoTokenizer.from_pretrained(Checkpoint(model).folder)
    bodies = {task: [body_of(ask, tokenizer, tokens) for ask in TASKS[task]] for task in tasks}
    try:
        trio.run(measure, sources, bodies, rounds)
    except (ContenderError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    cli.run(main, server_flags=True)
