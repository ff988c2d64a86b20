"""A reply that survives `kill -9`. This starts a server of its own, kills it, and starts another.

python examples/resume.py [MODEL]
"""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx
import openai

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUEST = {
    "model": MODEL,
    "messages": [{"role": "user", "content": "Tell a story about a lighthouse."}],
    "max_tokens": 60,
    "presence_penalty": 0.5,
}


class Reply:
    """All that a client must keep to resume: the seed, and the token ids that it has had."""

    def __init__(self, seed: int | None = None) -> None:
        self.seed = seed
        self.token_ids: list[int] = []
        self.text = ""

    def read(self, client: openai.OpenAI) -> Iterator[str]:
        extra = {"return_token_ids": True, "resume_token_ids": list(self.token_ids)}
        create = client.chat.completions.create
        for chunk in create(**REQUEST, seed=self.seed, stream=True, extra_body=extra):
            self.seed, [choice] = chunk.seed, chunk.choices
            self.token_ids += getattr(choice, "token_ids", [])
            self.text += (text := choice.delta.content or "")
            yield text


@contextmanager
def serving() -> Iterator[tuple[subprocess.Popen[bytes], openai.OpenAI]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tercet_server", "serve", MODEL, "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            while not is_ready(url := f"http://127.0.0.1:{port}"):
                if server.poll() is not None:
                    sys.exit(f"`tercet serve {MODEL}` failed")
                time.sleep(0.1)
            yield server, openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
        finally:
            server.kill()


def is_ready(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").is_success
    return False


reply = Reply()
with serving() as (server, client):
    for text in reply.read(client):
        print(text, end="", flush=True)
        if len(reply.token_ids) >= 12:
            server.kill()
            break
print(f" [killed after {len(reply.token_ids)} tokens] ", end="", flush=True)

with serving() as (server, client):
    for text in reply.read(client):
        print(text, end="", flush=True)
    unbroken = "".join(Reply(reply.seed).read(client))
print(f"\nThe same as a reply that was never interrupted: {reply.text == unbroken}")
