"""Times requests to any server that has OpenAI's `/v1/completions`."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

import h11
import trio

from bench.common.workloads import Reply
from tests.support.client import Response, fetch, open_request


class RefusedError(ConnectionError):
    """The server answered with a 4xx, so a retry would not help."""


@dataclass(frozen=True)
class Endpoint:
    port: int
    host: str = "127.0.0.1"
    root: str = "/v1"
    model: str | None = None

    @classmethod
    async def find(cls, url: str) -> Self:
        """Ask a server for its model's id. The URL may end in `/v1` or not."""
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port or 80
        root = f"{parts.path.rstrip('/').removesuffix('/v1')}/v1"
        with _as_connection_error():
            response = await fetch(port, f"{root}/models", host=host)
            await _check_status(response)
            return cls(port, host, root, (await response.json())["data"][0]["id"])

    async def complete(self, body: Mapping[str, Any]) -> Reply:
        reply, body = Reply(), {**body, "model": self.model}
        if body["stream"]:
            body["stream_options"] = {"include_usage": True}
        path, headers = f"{self.root}/completions", {"content-type": "application/json"}
        with _as_connection_error():
            async with open_request(self.port, path, body, headers, host=self.host) as response:
                await _check_status(response)
                if body["stream"]:
                    async for event in response:
                        _record(event, reply)
                else:
                    _record(await response.json(), reply)
        return reply


async def _check_status(response: Response) -> None:
    if (status := await response.head()) != 200:
        kind = RefusedError if 400 <= status < 500 else ConnectionError
        raise kind(f"it answered {status}: {(await response.read())[:300]!r}")


@contextmanager
def _as_connection_error() -> Iterator[None]:
    try:
        yield
    except (
        h11.ProtocolError,
        trio.BrokenResourceError,
        ValueError,
        LookupError,
        TypeError,
    ) as error:
        raise ConnectionError(f"its answer is not OpenAI's: {error!r}") from error


def _record(event: Mapping[str, Any], reply: Reply) -> None:
    if "error" in event:
        raise ConnectionError(str(event["error"]))
    for choice in event["choices"]:
        if choice["text"] or not reply.arrivals:
            reply.arrivals.append(time.perf_counter())
            reply.text += choice["text"]
    if usage := event.get("usage"):
        reply.prompt_tokens, reply.tokens = usage["prompt_tokens"], usage["completion_tokens"]
