"""Sends a real server a bounded mix of good and bad requests, and fails if a guarantee does.

Normal ("patient") clients share the server with clients that disconnect, reset the connection, stop
reading, or send invalid input. Meanwhile one more client sends each of the floods in
`tests/support/floods.py`.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import psutil
import trio
from typer import Option

from bench.common import cli
from tests.support import floods
from tests.support.client import (
    connect,
    fetch,
    idle,
    metrics_reach,
    open_request,
    read_metrics,
    reset_on_close,
)
from tests.support.launch import SERVE, Server, launch
from tests.support.shapes import write_shape
from tests.support.tiny_model import write_tiny_model
from tests.support.transports import CHAT, SOCKET, TRANSPORTS, ending, pending

KINDS = {
    "patient": 40,
    "hang-up": 25,
    "reset": 20,
    "bad input": 10,
    "garbage": 4.5,
    "resumed": 2,
    "stall": 0.5,
    "costly": 0.2,
}
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}
BAD_FIELDS = [{"n": 0}, {"messages": []}, {"logit_bias": {"99999": 1}}, {"stop": 5}, {"model": "x"}]
COSTLY_FIELDS = [  # the most expensive requests, within the limits or just past them
    {
        "stop": [f"{'e' * 1000}{n}" for n in range(256)],
        "logit_bias": {"71": 100},
        "max_tokens": 300,
    },
    {"messages": [{"role": "system", "content": f"{n:.>200}"} for n in range(9999)]},
    {"messages": [{"role": "user", "content": "x" * 7_000_000}]},
    {"n": 16, "top_logprobs": 20, "max_tokens": 40},
]
REQUESTS_PER_FLOOD = 20_000
MEMORY_SLACK = 16 * 2**20
TRIM_SECONDS = 3  # an idle server returns the pages that it has freed once a second
MAX_RECOMPUTED = 128  # of the tokens that a conversation's last turn was given
_TINY = {
    "max_position_embeddings": 32_768,
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "tie_word_embeddings": False,
}
MODELS: dict[str, Callable[[Path], Path]] = {
    "full": write_tiny_model,
    "window": partial(
        write_shape,
        settings={
            **_TINY,
            "model_type": "gemma3_text",
            "query_pre_attn_scalar": 16,
            "sliding_window": 72,
            "sliding_window_pattern": 2,
        },
    ),
    "hybrid": partial(
        write_shape,
        settings={
            **_TINY,
            "model_type": "qwen3_5_text",
            "full_attention_interval": 2,
            "mtp_num_hidden_layers": 1,
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 32,
        },
    ),
}
Cache = cli.one_of(MODELS)


class Soak:
    def __init__(self, server: Server, seed: int) -> None:
        self.counts: Counter[str] = Counter()
        self.broken: list[str] = []
        self._server = server
        self._port = server.port
        self._pick = random.Random(seed)
        self._bodies: list[dict[str, Any]] = []
        self._alone: list[Any] = []
        self._health_seconds: list[float] = []
        self._flooded: dict[str, Counter[int]] = {}

    async def run(self, requests: int, clients: int) -> dict[str, Any]:
        for index in range(16):
            await self._converse(index, turns=3)
        # Python retains its peak memory, which comes when several costly requests overlap. That is
        # rare, so the warm-up forces it, or it could later be mistaken for a leak.
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._chaos, requests // 4, clients)
            for fields in COSTLY_FIELDS * 2:
                nursery.start_soon(ending, self._port, "whole", self._bodies[0] | fields)
        warm_bytes, warm_descriptors = await self._at_rest()
        await self._chaos(requests - requests // 4, clients)
        end_bytes, end_descriptors = await self._at_rest()

        self._expect(end_bytes - warm_bytes < MEMORY_SLACK, "memory grew")
        self._expect(end_descriptors <= warm_descriptors, "file descriptors leaked")
        self._expect("Traceback" not in self._server.output, "the log has a traceback")
        metrics = await read_metrics(self._port)
        self._expect(metrics["accepted_tokens_total"] > 0, "no draft was accepted")
        return {
            "requests": dict(self.counts),
            "floods, by status": self._flooded,
            "blocks held at the end": metrics["kv_blocks_held"],
            "preemptions": metrics["preemptions_total"],
            "drafts, and those accepted": [
                metrics[f"{k}_tokens_total"] for k in ("drafted", "accepted")
            ],
            "share of prompt tokens cached": round(
                metrics["cached_tokens_total"] / metrics["prompt_tokens_total"], 2
            ),
            "readers dropped": len(self._server.events("dropped a client")),
            "MiB, warm and at the end": [round(b / 2**20, 1) for b in (warm_bytes, end_bytes)],
            "descriptors, warm and at the end": [warm_descriptors, end_descriptors],
            "/health seconds, median and longest": [
                round(summary(self._health_seconds), 3) for summary in (statistics.median, max)
            ],
        }

    async def _converse(self, index: int, turns: int) -> None:
        """Run a conversation alone, and keep each turn's request and reply for the chaos."""
        # From about 70 to 400 tokens: the longer ones span several windows and state snapshots.
        preamble = f"Shared preamble number {index % 3}. " * (3 + 7 * (index % 3))
        messages, seen = [{"role": "system", "content": preamble}], 0
        # A low top_k gives whole words, so that the next turn repeats the reply's tokens exactly.
        sampling = {"seed": index, "top_k": 4 if index % 2 else 0}
        for turn in range(1, turns + 1):
            words = self._pick.choices(["fox", "dog", "tea", "漢字"], k=self._pick.randint(1, 40))
            messages = [*messages, {"role": "user", "content": " ".join(words)}]
            # The last reply is long, so that it outgrows its blocks and forces preemptions.
            longest = 200 if turn == turns else 40
            body = {"messages": messages, "max_tokens": self._pick.randint(1, longest), **sampling}
            answer = await (await fetch(self._port, CHAT, body)).json()
            [choice], usage = answer["choices"], answer["usage"]
            self._bodies.append(body)
            self._alone.append((text := choice["message"]["content"], choice["stop_reason"]))
            again = seen - usage["prompt_tokens_details"]["cached_tokens"]
            self._expect(again <= MAX_RECOMPUTED, f"a turn recomputed {again} tokens")
            messages = [*messages, {"role": "assistant", "content": text}]
            seen = usage["prompt_tokens"]

    async def _chaos(self, requests: int, clients: int) -> None:
        async def client(user: str, kinds: Iterator[str]) -> None:
            for kind in kinds:
                self.counts[kind] += 1
                with trio.fail_after(120):
                    await self._request(kind, self._pick.choice(TRANSPORTS), user)

        async def flood() -> None:
            for each in floods.FLOODS * (1 + requests // REQUESTS_PER_FLOOD):
                with trio.fail_after(300):
                    statuses = await each(self._port)
                self._flooded.setdefault(each.__name__, Counter()).update(statuses)
                self._expect(statuses.keys() <= {0, 200, 400, 404, 429}, f"a flood got {statuses}")

        async def watch_health() -> None:
            while True:
                began = time.perf_counter()
                self._expect((await fetch(self._port, "/health")).status == 200, "/health failed")
                self._health_seconds.append(time.perf_counter() - began)
                await trio.sleep(0.25)

        kinds = iter(self._pick.choices(list(KINDS), list(KINDS.values()), k=requests))
        async with trio.open_nursery() as watcher:
            watcher.start_soon(watch_health)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(flood)
                for number in range(clients):
                    nursery.start_soon(client, str(number), kinds)
            watcher.cancel_scope.cancel()

    async def _request(self, kind: str, transport: str, user: str) -> None:
        pick, port = self._pick, self._port
        index = pick.randrange(len(self._bodies))
        body = self._bodies[index] | {"user": user}
        match kind:
            case "patient":
                reply = await ending(port, transport, body)
                self._expect(reply == self._alone[index], f"a reply changed: {reply}")
            case "hang-up" | "reset":
                async with pending(
                    port, transport, body | ENDLESS | {"n": 1 + index % 3}
                ) as stream:
                    await trio.sleep(pick.choice([0, 0.003, 0.03, 0.3]) * pick.random())
                    if kind == "reset":
                        reset_on_close(stream)
            case "stall":
                wordy = body | ENDLESS | {"top_logprobs": 20}
                transport = "stream" if transport == "whole" else transport
                async with pending(port, transport, wordy, small_window=True):
                    await trio.sleep(5)
            case "bad input":
                _, code = await ending(port, transport, body | pick.choice(BAD_FIELDS))
                self._expect(code in ("invalid_request", "model_not_found"), f"bad input: {code}")
            case "costly":
                _, code = await ending(port, "whole", body | pick.choice(COSTLY_FIELDS))
                # A large body may be refused before its user is known, beside a flood of others.
                allowed = None, "context_length_exceeded", "overloaded"
                self._expect(code in allowed, f"costly: {code}")
            case "resumed":
                asked = body | {"return_token_ids": True}
                [whole] = (await (await fetch(port, CHAT, asked)).json())["choices"]
                had = whole["token_ids"][: pick.randint(1, len(whole["token_ids"]))]
                asked["resume_token_ids"] = had
                [rest] = (await (await fetch(port, CHAT, asked)).json())["choices"]
                self._expect(
                    had + rest["token_ids"] == whole["token_ids"], "a resumed reply changed"
                )
            case "garbage":
                opening = pick.choice(["", f"POST {CHAT} HTTP/1.1\r\n", f"GET {SOCKET} "])
                async with await connect(port) as stream:
                    with suppress(trio.BrokenResourceError):
                        await stream.send_all(opening.encode() + pick.randbytes(200))

    async def _at_rest(self) -> tuple[int, int]:
        """Resident memory and open file descriptors, once the server has gone idle."""
        process = psutil.Process(self._server.process.pid)
        with trio.move_on_after(20) as timeout:
            await metrics_reach(self._port, idle)
            while len(process.net_connections("tcp")) > 1:  # noqa: ASYNC110 (another process)
                await trio.sleep(0.05)
        self._expect(not timeout.cancelled_caught, "blocks, requests or sockets are still held")
        await trio.sleep(TRIM_SECONDS)
        return process.memory_info().rss, process.num_fds()

    def _expect(self, holds: bool, complaint: str) -> None:
        if not holds:
            self.broken.append(complaint)


async def steps_after_hang_up(port: int, reset: bool) -> int:
    """Disconnect, and count the steps from the last token read until the KV blocks are free."""
    before = await metrics_reach(port, idle)
    # A large `n` makes a step much longer than the time that a token takes to reach the client.
    body = {"prompt": "Once", "n": 64, "stream": True, "return_token_ids": True, "ignore_eos": True}
    async with open_request(port, "/v1/completions", body) as response:
        steps_read = 0
        while steps_read < 3:
            [choice] = (await anext(response))["choices"]
            steps_read += len(choice["token_ids"]) if choice["index"] == 0 else 0
        if reset:
            reset_on_close(response.stream)
    after = await metrics_reach(port, idle)
    return int(after["steps_total"] - before["steps_total"]) - steps_read


async def outlasts_its_log(fault: str, model: Path, requests: int) -> bool:
    with floods.with_log_fault(fault, [*SERVE, model]) as (process, port):
        await floods.until_ready(port)
        with trio.move_on_after(120):
            if await floods.backlog(port, requests) == {200: requests}:
                process.terminate()
                return await trio.to_thread.run_sync(process.wait, abandon_on_cancel=True) == 0
    return False


def main(
    cache: Annotated[Cache, Option(help="The kind of KV cache in the tiny model.")] = Cache.full,
    requests: int = 20_000,
    clients: int = 32,
    seed: int = 0,
    hang_ups: Annotated[int, Option(help="Disconnects to time in steps, on the real model.")] = 40,
    log_requests: Annotated[int, Option(help="Requests to send under each log fault.")] = 500,
    real_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    # Tight limits, so that requests also queue, get preempted and get dropped.
    flags = ["--stall-timeout", "3", "--kv-cache-tokens", "1280", "--max-running", "12"]
    flags += ["--max-waiting", "256"]
    # By default glibc retains large freed buffers. That varies by tens of MiB, and hides a leak.
    variables = {"MALLOC_MMAP_THRESHOLD_": str(2**17), "MALLOC_TRIM_THRESHOLD_": str(2**17)}
    with tempfile.TemporaryDirectory() as folder:
        model = MODELS[cache](Path(folder))
        with launch(floods.with_descriptors(1024, [*SERVE, model, *flags]), variables) as server:
            soak = Soak(server, seed)
            report = trio.run(soak.run, requests, clients)
        for fault in floods.LOG_FAULTS if log_requests else ():
            if not trio.run(outlasts_its_log, fault, model, log_requests):
                soak.broken.append(f"it did not outlast its log: {fault}")
    if hang_ups:
        with launch([*SERVE, real_model]) as server:
            steps = Counter(
                trio.run(steps_after_hang_up, server.port, index % 2 == 0)
                for index in range(hang_ups)
            )
        report["hang-ups, by steps until the blocks were free"] = steps
        if max(steps) > 2:
            soak.broken.append(f"a hang-up took {max(steps)} steps")
    print(json.dumps({**report, "broken": soak.broken[:20]}, indent=2))
    sys.exit(bool(soak.broken))


if __name__ == "__main__":
    cli.run(main)
