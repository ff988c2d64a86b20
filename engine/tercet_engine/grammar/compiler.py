"""Compiles grammars off the event loop, within a time limit, and caches them."""

import math
import subprocess
import sys
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import trio
from llguidance import LLMatcher, LLParserLimits

from tercet_engine.formats.tool_calls import ToolCallFormat
from tercet_engine.grammar.lark_grammar import write_grammar
from tercet_engine.grammar.vocabulary import GrammarVocabulary, explain
from tercet_engine.types.constraints import Constraint
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.plan import Grammar
from tercet_engine.types.reasoning import ReasoningTags
from tercet_engine.types.tools import Tools

MAX_SECONDS = 5
MAX_CHARACTERS = 2**19
_CACHED = 128
_CACHED_CHARACTERS = 2**21  # a compiled grammar takes a few hundred times its source's size
_MAX_CONCURRENT = 2


class GrammarSpec(NamedTuple):
    """The grammar of a reply, before it is compiled."""

    candidates: Sequence[str]
    """In Lark. The first that compiles is used."""
    param: str
    """The field of the request that it comes from."""
    covers_reply: bool
    to_prompt: bool
    """Whether the tokens that it forces at the start are markup, which can go into the prompt."""


class _Attempt:
    def __init__(self) -> None:
        self.lock = trio.Lock()
        self.outcome: LLMatcher | str | None = None


class GrammarCompiler:
    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self.vocabulary = vocabulary
        self._cache: OrderedDict[str, LLMatcher | str] = OrderedDict()  # or why it was refused
        self._attempts: WeakValueDictionary[str, _Attempt] = WeakValueDictionary()
        self._limiter = trio.CapacityLimiter(_MAX_CONCURRENT)

    async def compile(self, spec: GrammarSpec) -> Grammar:
        for text in spec.candidates:
            if isinstance(outcome := await self._outcome(text), LLMatcher):
                matcher = outcome.deep_copy()
                start = (
                    await trio.to_thread.run_sync(_take_forced, matcher) if spec.to_prompt else ()
                )
                return Grammar(matcher, start, spec.covers_reply)
        raise InvalidRequestError(f"{spec.param} cannot be enforced: {outcome}", spec.param)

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
                        attempt.outcome = self._store(text, await self._compile(text))
            if attempt.outcome is None:  # this is not cached, as the machine may only be busy
                attempt.outcome = f"it took over {MAX_SECONDS} s to compile"
            return attempt.outcome

    async def _compile(self, text: str) -> LLMatcher | str:
        program = Path(__file__).with_name("compile_check.py")
        check = await trio.run_process(
            [sys.executable, "-P", program, str(math.ceil(MAX_SECONDS) + 1)],
            stdin=text.encode(errors="replace"),
            stderr=subprocess.DEVNULL,
            check=False,
            start_new_session=True,  # out of the reach of a Ctrl-C that is meant for the server
        )
        if check.returncode > 0:
            raise RuntimeError(f"{program} failed with the status {check.returncode}")
        if check.returncode < 0:
            return "it is too large, or nested too deeply"
        return await trio.to_thread.run_sync(self._build, text, abandon_on_cancel=True)

    def _build(self, text: str) -> LLMatcher | str:
        # The usual limits would end a reply at an object with 500 optional properties.
        limits = LLParserLimits(max_items_in_row=2**16, step_max_items=2**18, verbose_errors=False)
        matcher = LLMatcher(self.vocabulary.tokens, text, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only here
        return explain(matcher) if matcher.is_error() else matcher

    def _store(self, text: str, outcome: LLMatcher | str) -> LLMatcher | str:
        self._cache[text] = outcome
        while len(self._cache) > _CACHED or sum(map(len, self._cache)) > _CACHED_CHARACTERS:
            self._cache.popitem(last=False)
        return outcome


def grammar_spec(
    compiler: GrammarCompiler | None,
    constraint: Constraint | None,
    tools: Tools,
    calls: ToolCallFormat,
    reasoning: ReasoningTags | None,
) -> GrammarSpec:
    """This blocks. `compiler` is None for a tokenizer that llguidance cannot use."""
    constraint = None if tools.required else constraint
    param = "constraint" if constraint else "tools"
    if compiler is None:
        problem = f"{param} cannot be enforced with this model's tokenizer; the log says why"
        raise InvalidRequestError(problem, param)
    write = partial(write_grammar, constraint, tools, calls, reasoning, compiler.vocabulary.special)
    candidates = [write()]
    # A tool that is not strict must not fail the request, so its schema may be left unenforced.
    if not all(tool.strict for tool in tools.allowed):
        candidates.append(write(loosely=True))
    return GrammarSpec(candidates, param, tools.required or constraint is not None, tools.required)


def _take_forced(matcher: LLMatcher) -> tuple[int, ...]:
    tokens = matcher.compute_ff_tokens()
    matcher.consume_tokens(tokens)
    return tuple(tokens)
