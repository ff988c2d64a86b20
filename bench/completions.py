"""Times requests to any server that has OpenAI's `/v1/completions`."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

from bench.client import fetch, open_request
from bench.workloads import Reply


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
        response = await fetch(port, f"{root}/models", host=host)
        if response.status != 200:
            raise ConnectionError(f"{url} answers {response.status} when asked for its models")
        return cls(port, host, root, (await response.json())["data"][0]["id"])

    async def complete(self, body: Mapping[str, Any]) -> Reply:
        reply, body = Reply(), {**body, "model": self.model}
        if body["stream"]:
            body["stream_options"] = {"include_usage": True}
        path = f"{self.root}/completions"
        headers = {"content-type": "application/json"}
        async with open_request(self.port, path, body, headers, host=self.host) as response:
            if await response.head() != 200:
                raise ConnectionError(f"{response.status}: {(await response.read())[:300]!r}")
            if body["stream"]:
                async for event in response:
                    _record(event, reply)
            else:
                _record(await response.json(), reply)
        return reply


def _record(event: Mapping[str, Any], reply: Reply) -> None:
    if "error" in event:
        raise ConnectionError(str(event["error"]))
    for choice in event["choices"]:
        if choice["text"] or not reply.arrivals:
            reply.arrivals.append(time.perf_counter())
            reply.text += choice["text"]
    if usage := event.get("usage"):
        reply.prompt_tokens, reply.tokens = usage["prompt_tokens"], usage["completion_tokens"]
