"""What one client, or the host, can do to a server. Each is bounded, and stays on loopback."""

import itertools
import json
import os
import re
import resource
import socket
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from typing import Any

import trio

from tests.support.client import connect, fetch, request_bytes, reset_on_close
from tests.support.launch import kill_tree, plain_environment
from tests.support.transports import CHAT, TEXT, fragments, frame, open_raw_socket

HOG = {"user": "hog", "max_tokens": 4}
LOG_FAULTS = "unread", "reader gone", "closed"

_numbers = itertools.count()


def allow_many_descriptors() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2**16), hard))


def with_descriptors(limit: int, command: Sequence[object]) -> list[object]:
    """The command, under this hard limit. It also raises this process's own soft one."""
    allow_many_descriptors()
    return ["sh", "-c", f'ulimit -n {limit} && exec "$@"', "sh", *command]


async def at_once(port: int, path: str, bodies: Iterable[Any]) -> Counter[int]:
    """The counts of the statuses. 0 is for a connection that was reset."""
    statuses: Counter[int] = Counter()

    async def send(body: Any) -> None:
        status = 0
        with suppress(trio.BrokenResourceError):
            status = (await fetch(port, path, body)).status
        statuses[status] += 1

    async with trio.open_nursery() as nursery:
        for body in bodies:
            nursery.start_soon(send, body)
    return statuses


async def idle_connections(port: int, count: int = 1100) -> Counter[int]:
    async with AsyncExitStack() as stack:
        for _ in range(count):
            await stack.enter_async_context(await connect(port))
        return await at_once(port, "/health", [None])


async def long_prompts(port: int, count: int = 200, characters: int = 12_000) -> Counter[int]:
    body = json.dumps({**HOG, "prompt": "fox " * (characters // 4)}).encode()
    return await at_once(port, TEXT, [body] * count)


async def refused_bodies(port: int, count: int = 200) -> Counter[int]:
    messages = [{"role": "user", "content": "x" * 3_000_000}]
    faults = {}, {"top_p": 2}, {"model": "missing"}, {"stop": 5}
    bodies = [json.dumps({**HOG, "messages": messages, **fault}).encode() for fault in faults]
    return await at_once(port, CHAT, itertools.islice(itertools.cycle(bodies), count))


async def cut_uploads(port: int, count: int = 24, size: int = 6_000_000) -> Counter[int]:
    """One after another, over HTTP and WebSocket. Each is closed, or reset, a byte short."""
    uploads = request_bytes(CHAT, b" " * size)[:-1], frame(b" " * size)[:-1]
    for number in range(count):
        over_socket = number % 2
        async with open_raw_socket(port) if over_socket else await connect(port) as stream:
            with suppress(trio.BrokenResourceError):
                await stream.send_all(uploads[over_socket])
            if number % 4 > 1:
                reset_on_close(stream)
    return Counter({0: count})


async def fragmented_messages(port: int, count: int = 2, size: int = 50_000) -> Counter[int]:
    """Chats in WebSocket frames of one byte. One that is answered counts as a 200."""
    chat = {"type": "chat", "id": "a", "messages": [{"role": "user", "content": "fox"}], **HOG}
    frames, statuses = fragments(json.dumps(chat).encode().rjust(size), 1), Counter[int]()

    async def send() -> None:
        async with open_raw_socket(port) as stream:
            await stream.send_all(frames)
            received = b""
            while not (end := re.search(rb'"type":"(done|error)"', received)):
                await stream.send_all(frame(b"", opcode=10))  # a pong, to be taken for alive
                received += (data := await stream.receive_some())
                if not data:
                    break
            statuses[1006 if end is None else 200 if end[1] == b"done" else 429] += 1

    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(send)
    return statuses


def new_schema() -> dict[str, Any]:
    return {"guided_json": {"enum": [f"value {next(_numbers)}"]}, "prompt": "fox"}


async def new_schemas(port: int, count: int = 24) -> Counter[int]:
    return await at_once(port, TEXT, [HOG | new_schema() for _ in range(count)])


async def many_replies(port: int, count: int = 8) -> Counter[int]:
    return await at_once(port, TEXT, [{**HOG, "prompt": "fox", "n": 128}] * count)


async def backlog(port: int, count: int = 500) -> Counter[int]:
    return await at_once(port, TEXT, [{**HOG, "prompt": "fox"}] * count)


async def end_tokens(port: int, count: int = 20_000) -> Counter[int]:
    name = (await (await fetch(port, "/tokenizer_info")).json())["eos_token"]
    *_, token = (await (await fetch(port, "/tokenize", {"prompt": name})).json())["tokens"]
    forced = {"prompt": "fox", "max_tokens": count, "ignore_eos": True, "logit_bias": {token: 100}}
    return await at_once(port, TEXT, [HOG | forced])


FLOODS = (
    idle_connections,
    long_prompts,
    refused_bodies,
    cut_uploads,
    fragmented_messages,
    new_schemas,
    many_replies,
    backlog,
    end_tokens,
)


@contextmanager
def with_log_fault(
    fault: str, command: Sequence[object]
) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    """A server whose output has one of `LOG_FAULTS`, and its port. It may still be loading."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    closing = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"] if fault == "closed" else []
    arguments = [*closing, *map(str, command), "--port", str(port)]
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb") as log, os.fdopen(writer, "wb") as output:
        process = subprocess.Popen(arguments, stdout=output, stderr=output, env=plain_environment())
        if fault == "reader gone":
            log.close()
        try:
            yield process, port
        finally:
            kill_tree(process)


async def until_ready(port: int) -> None:
    with trio.fail_after(120):
        while True:
            with suppress(OSError):
                if (await fetch(port, "/health")).status == 200:
                    return
            await trio.sleep(0.05)
