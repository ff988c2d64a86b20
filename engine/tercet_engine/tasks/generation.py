"""The task of a language model: prompts go in, and a stream of replies comes out."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple, Self

from tercet_engine.formats.chat import AnyPrompt, Chat, Prompt, as_prompt
from tercet_engine.inputs.processor import InputProcessor
from tercet_engine.runtime.lease import OpenLease
from tercet_engine.stream import Stream, usage_of
from tercet_engine.tasks.task import Job, Task
from tercet_engine.types.client import Client
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.sampling import Sampling


class GenerateCall(NamedTuple):
    prompts: Sequence[Prompt]
    samplings: Sequence[Sampling]

    @classmethod
    def of(
        cls, prompts: Sequence[AnyPrompt], sampling: Sampling | Sequence[Sampling] | None
    ) -> Self:
        """From the arguments of `Engine.generate_batch`."""
        if isinstance(prompts, str | Chat) or not prompts:
            raise InvalidRequestError("a batch must be a list of at least one prompt", "prompt")
        chat = as_prompt(prompts)
        prompts = [chat] if isinstance(chat, Chat) else prompts
        if not isinstance(sampling, Sequence):
            sampling = [sampling or Sampling()] * len(prompts)
        if len(sampling) != len(prompts):
            problem = f"sampling has {len(sampling)} entries, for {len(prompts)} prompts"
            raise InvalidRequestError(problem, "sampling")
        return cls([*map(as_prompt, prompts)], [*sampling])


@dataclass(frozen=True, kw_only=True)
class Generation(Task[GenerateCall, Stream]):
    capability, does, do = "chat", "generates", "generate"

    inputs: InputProcessor

    async def prepare(self, call: GenerateCall, adapter: int, client: Client) -> Job[Stream]:
        replies = await self.inputs.for_adapter(adapter).process(*call, adapter, client)

        @asynccontextmanager
        async def run(open_lease: OpenLease) -> AsyncIterator[Stream]:
            async with open_lease([r.request for r in replies if not r.has_ended]) as lease:
                yield Stream(lease, replies)

        return Job(usage_of(replies).prompt_tokens, run)
