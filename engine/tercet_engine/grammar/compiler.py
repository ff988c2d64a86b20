"""Compiles grammars beside the event loop, within a time limit, and keeps the latest."""

import math
import subprocess
import sys
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import trio
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tercet_engine.grammar.vocabulary import explain
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.plan import Grammar

MAX_SECONDS = 5
MAX_CHARACTERS = 2**19
_CACHED = 128
_CACHED_CHARACTERS = 2**21  # a compiled grammar is some hundred times its source
_AT_ONCE = 2


class GrammarSpec(NamedTuple):
    """The grammar of a reply."""

    attempts: Sequence[str]
    """The first of these that compiles is used."""
    param: str
    """The field of the request that it comes from."""
    binding: bool
    """Whether it governs the whole reply, rather than only the calls that it may have."""
    prefill: bool
    """Whether the start that it forces is markup, which can go into the prompt."""


class _Attempt:
    def __init__(self) -> None:
        self.lock = trio.Lock()
        self.outcome: LLMatcher | str | None = None


class GrammarCompiler:
    def __init__(self, vocabulary: LLTokenizer) -> None:
        self._vocabulary = vocabulary
        self._cache: OrderedDict[str, LLMatcher | str] = OrderedDict()  # or why it was refused
        self._attempts: WeakValueDictionary[str, _Attempt] = WeakValueDictionary()
        self._limiter = trio.CapacityLimiter(_AT_ONCE)

    async def compile(self, source: GrammarSpec) -> Grammar:
        for text in source.attempts:
            if isinstance(outcome := await self._outcome(text), LLMatcher):
                matcher = outcome.deep_copy()
                start = (
                    await trio.to_thread.run_sync(_take_start, matcher) if source.prefill else ()
                )
                return Grammar(matcher, start, source.binding)
        raise InvalidRequestError(f"{source.param} cannot be enforced: {outcome}", source.param)

    async def _outcome(self, text: str) -> LLMatcher | str:
        if len(text) > MAX_CHARACTERS:
            return f"its grammar has over {MAX_CHARACTERS} characters"
        if text in self._cache:
            self._cache.move_to_end(text)
            return self._cache[text]
        # Requests that come together compile it once. If the first is cancelled, the next does.
        attempt = self._attempts.setdefault(text, _Attempt())
        async with attempt.lock:
            if attempt.outcome is None:
                async with self._limiter:
                    with trio.move_on_after(MAX_SECONDS):
                        attempt.outcome = self._keep(text, await self._compile(text))
            if attempt.outcome is None:  # this is not kept, as the machine may only be busy
                attempt.outcome = f"it took over {MAX_SECONDS} s to compile"
            return attempt.outcome

    async def _compile(self, text: str) -> LLMatcher | str:
        program = Path(__file__).with_name("compile_check.py")
        trial = await trio.run_process(
            [sys.executable, "-P", program, str(math.ceil(MAX_SECONDS) + 1)],
            stdin=text.encode(errors="replace"),
            stderr=subprocess.DEVNULL,
            check=False,
            start_new_session=True,  # out of the reach of a Ctrl-C that is meant for the server
        )
        if trial.returncode > 0:
            raise RuntimeError(f"{program} failed with the status {trial.returncode}")
        if trial.returncode < 0:
            return "it is too large, or nested too deeply"
        return await trio.to_thread.run_sync(self._build, text, abandon_on_cancel=True)

    def _build(self, text: str) -> LLMatcher | str:
        # The usual limits would end a reply at an object with 500 optional properties.
        limits = LLParserLimits(max_items_in_row=2**16, step_max_items=2**18, verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, text, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only here
        return explain(matcher) if matcher.is_error() else matcher

    def _keep(self, text: str, outcome: LLMatcher | str) -> LLMatcher | str:
        self._cache[text] = outcome
        while len(self._cache) > _CACHED or sum(map(len, self._cache)) > _CACHED_CHARACTERS:
            self._cache.popitem(last=False)
        return outcome


def _take_start(matcher: LLMatcher) -> tuple[int, ...]:
    tokens = matcher.compute_ff_tokens()
    matcher.consume_tokens(tokens)
    return tuple(tokens)
