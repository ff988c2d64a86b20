"""The benchmark's workloads, and their prompts."""

import random
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import trio

SAMPLING = {"temperature": 1.0, "top_k": 40, "top_p": 0.95}

_WORDS = """
time year people way day man thing woman life child world school state family student group
country problem hand part place case week company system program question work government number
night point home water room mother area money story fact month right study book eye job word
business side kind head house service friend father power hour game line end member law car city
name team minute idea body back parent face level office door health person art war history party
""".split()  # noqa: SIM905
_SECONDS_BETWEEN_LEAVERS = 0.15


@dataclass
class Reply:
    sent: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)
    """When each chunk of text arrived."""
    text: str = ""
    prompt_tokens: int = 0
    tokens: int = 0


Complete = Callable[[Mapping[str, Any]], Awaitable[Reply]]
"""Runs one `/v1/completions` request, given its body."""
Writer = Callable[[int], Any]
"""Makes a prompt with the given number of tokens."""


def random_words(tokenizer: Any) -> Writer:
    """Every prompt is different, so that prefix caching cannot help."""

    def write(tokens: int) -> str:
        text = "".join(f" {word}" for word in random.choices(_WORDS, k=tokens))
        return str(tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[:tokens]))

    return write


def copying_task(tokenizer: Any) -> Writer:
    """Prompts that ask the model to copy a passage of real text, with one word changed."""
    licence = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
    token_ids = tokenizer.encode(licence[licence.index("2. Grant") :][:4000])

    def write(tokens: int) -> str:
        task = f'Task {random.randrange(10**6)}. Copy this text, but write "Book" for "Work".'
        message = {"role": "user", "content": f"{task}\n\n{tokenizer.decode(token_ids[:tokens])}"}
        chat = tokenizer.apply_chat_template([message], tokenize=False, add_generation_prompt=True)
        return f"{chat}2. Grant"

    return write


@dataclass(frozen=True)
class Run:
    seconds: float
    tokens: int
    replies: list[Reply]

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


@dataclass(frozen=True)
class Workload:
    name: str
    clients: int
    requests_each: int
    tokens_in: int
    tokens_out: int
    preamble: int = 0
    """Tokens in a prefix that all clients share. If set, each client's requests are multi-turn."""
    leavers: int = 0
    """Extra clients that disconnect within a second. Their tokens are not counted."""
    writer: Callable[[Any], Writer] = random_words
    sampling: Mapping[str, Any] = field(default_factory=SAMPLING.copy)
    by_phase: bool = False
    """Whether its one request gives a figure for its prefill, and another for its decode."""

    @property
    def titles(self) -> list[str]:
        """Of its figures."""
        return [f"{self.name} prefill", f"{self.name} decode"] if self.by_phase else [self.name]

    async def run(self, complete: Complete, write: Writer) -> list[Run]:
        """One for each title. It counts output tokens, or prompt tokens for a prefill."""
        replies: list[Reply] = []

        def body(prompt: Any, tokens: int, stream: bool = True) -> dict[str, Any]:
            asked = {"prompt": prompt, "max_tokens": tokens, "stream": stream}
            return {**asked, "ignore_eos": True, **self.sampling}

        async def stay(history: str, prompts: list[Any]) -> None:
            for new in prompts:
                prompt = history + new if history else new
                replies.append(reply := await complete(body(prompt, self.tokens_out)))
                if reply.tokens != self.tokens_out:
                    raise RuntimeError(f"{reply.tokens} tokens came, not {self.tokens_out}")
                history = history and prompt + reply.text

        async def leave(index: int, prompt: Any) -> None:
            await trio.sleep(index * _SECONDS_BETWEEN_LEAVERS)
            with trio.move_on_after(random.Random(index).uniform(0.2, 1)):
                await complete(body(prompt, 1000, stream=index % 2 == 0))

        preamble = write(self.preamble) if self.preamble else ""
        async with trio.open_nursery() as leaving:
            for index in range(self.leavers):
                leaving.start_soon(leave, index, write(256))
            async with trio.open_nursery() as staying:
                for _ in range(self.clients):
                    prompts = [write(self.tokens_in) for _ in range(self.requests_each)]
                    staying.start_soon(stay, preamble, prompts)
                began = time.perf_counter()
            seconds = time.perf_counter() - began
        if self.by_phase:
            [reply], first = replies, replies[0].arrivals[0]
            prefill = Run(first - reply.sent, reply.prompt_tokens, replies)
            return [prefill, Run(began + seconds - first, reply.tokens - 1, replies)]
        counts = [r.prompt_tokens if self.tokens_out == 1 else r.tokens for r in replies]
        return [Run(seconds, sum(counts), replies)]


WARM_UP = Workload("warm-up", 4, 1, 64, 8)
STANDARD = [
    Workload("single", 1, 1, 64, 128),
    Workload("batch", 16, 2, 256, 128),
    Workload("prefill", 1, 1, 2000, 1),
    Workload("turns", 8, 4, 32, 32, preamble=1000),
    Workload("churn", 8, 2, 64, 128, leavers=24),
    Workload("long", 1, 1, 7500, 97, by_phase=True),
]
COPY = Workload("copy", 1, 1, 256, 200, writer=copying_task, sampling={"temperature": 0})
