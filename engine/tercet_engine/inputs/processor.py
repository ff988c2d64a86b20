"""Turns a caller's prompts into the replies that the engine will generate."""

import itertools
import secrets
from collections.abc import Iterable, Iterator, Sequence

import trio

from tercet_engine.grammar.compiler import GrammarCompiler
from tercet_engine.inputs.briefs import ProcessedPrompt, brief
from tercet_engine.inputs.prompts import ModelText, Prompt
from tercet_engine.outputs.processor import OutputProcessor
from tercet_engine.runtime.bridge import Bridge
from tercet_engine.types.chat import Chat
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.plan import Grammar, InputEmbeddings, Request
from tercet_engine.types.sampling import Sampling, keyed_bits
from tercet_engine.vision.encoder import ImageSpan


class Replies:
    def __init__(
        self,
        bridge: Bridge,
        text: ModelText,
        default_max_tokens: int,
        threads: trio.CapacityLimiter,
    ) -> None:
        self._bridge = bridge
        self._text = text
        self._default_max_tokens = default_max_tokens
        self._threads = threads
        self._compiler = text.grammar_vocabulary and GrammarCompiler(text.grammar_vocabulary.tokens)
        self._request_ids = itertools.count()

    async def prepare(
        self, prompts: Sequence[Prompt], sampling: Sampling, adapter: int
    ) -> list[OutputProcessor]:
        if isinstance(prompts, str) or not prompts:
            raise InvalidRequestError("a batch must be a list of at least one prompt", "prompt")

        shown = [(prompt, await self.open_images(prompt)) for prompt in prompts]

        def read() -> tuple[Sampling, list[ProcessedPrompt]]:
            resolved = self._text.resolve(sampling)
            return resolved, [brief(self._text, *each, resolved) for each in shown]

        resolved, briefs = await trio.to_thread.run_sync(
            read, limiter=self._threads, abandon_on_cancel=True
        )
        grammars = [
            await self._compiler.compile(b.source) if self._compiler and b.source else None
            for b in briefs
        ]
        patches = [await self._patches(b) for b in briefs]
        choices = self._choices(zip(briefs, grammars, patches, strict=True), resolved, adapter)
        return await trio.to_thread.run_sync(
            lambda: list(choices), limiter=self._threads, abandon_on_cancel=True
        )

    async def open_images(self, prompt: Prompt, *, must_fit: bool = True) -> Sequence[ImageSpan]:
        def check(tokens: int) -> None:
            if must_fit:
                self._text.check_length(tokens, "messages", "at least ")

        if not (self._text.image_encoder and isinstance(prompt, Chat) and prompt.images):
            return ()
        with self._bridge.reserve_capacity():
            return await self._text.image_encoder.open(prompt.images, check)

    async def _patches(self, its_brief: ProcessedPrompt) -> tuple[InputEmbeddings, ...]:
        if not (self._text.image_encoder and its_brief.images):
            return ()
        with self._bridge.reserve_capacity():
            return await self._text.image_encoder.patches(
                its_brief.images, self._bridge.run_between_steps
            )

    def _choices(
        self,
        prompts: Iterable[tuple[ProcessedPrompt, Grammar | None, tuple[InputEmbeddings, ...]]],
        sampling: Sampling,
        adapter: int,
    ) -> Iterator[OutputProcessor]:
        end_tokens = frozenset(sampling.stop_token_ids)
        if not sampling.ignore_eos:
            end_tokens |= self._text.end_tokens
        group, indexes = next(self._request_ids), itertools.count()
        for its_brief, grammar, patches in prompts:
            token_ids = its_brief.token_ids + (grammar.forced_prefix if grammar else ())
            self._text.check_length(len(token_ids), "messages")
            max_tokens, length_reason = self._limit(len(token_ids), sampling)
            seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
            for reply in range(sampling.n):
                request = Request(
                    id=next(self._request_ids),
                    prompt=token_ids,
                    max_tokens=max_tokens,
                    end_tokens=end_tokens,
                    sampling=sampling,
                    seed=keyed_bits(seed, reply),
                    group=group,
                    grammar=grammar,
                    thinking_budget=its_brief.thinking_budget,
                    input_embeddings=patches,
                    adapter=adapter,
                )
                yield OutputProcessor(
                    next(indexes), request, its_brief, self._text.tokenizer, length_reason
                )

    def _limit(self, prompt_tokens: int, sampling: Sampling) -> tuple[int, str | None]:
        """The most tokens that a reply may have, and the `stop_reason` if it gets there."""
        cap, reason = sampling.max_tokens, None
        if cap is None:
            cap, reason = max(self._default_max_tokens, sampling.min_tokens), "default_max_tokens"
        room = self._text.context - prompt_tokens
        # A prompt that is only echoed gets a token all the same, which its reader never sees.
        return (room, "context") if room < cap else (max(cap, 1), reason)
