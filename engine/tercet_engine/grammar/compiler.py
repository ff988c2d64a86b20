"""Compiles grammars off the event loop, within a time limit, and caches them."""

import json
import logging
import math
import subprocess
import sys
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

import trio
from llguidance import LLMatcher, LLParserLimits

from tercet_engine.fair_limiter import FairLimiter
from tercet_engine.grammar.spec import GrammarSpec, Pruned, describe
from tercet_engine.grammar.vocabulary import GrammarVocabulary, explain
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.plan import Grammar

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_SECONDS = 5
MAX_CHARACTERS = 2**19
_CACHED = 128
_CACHED_CHARACTERS = 2**21  # a compiled grammar takes a few hundred times its source's size
_MAX_CONCURRENT = 2
_CRASHED = "it is too large, or nested too deeply"


class _Attempt:
    def __init__(self) -> None:
        self.lock = trio.Lock()
        self.outcome: Any = None


class GrammarCompiler:
    """In this class, an outcome that is a string says why the work failed."""

    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self.vocabulary = vocabulary
        self._cache: OrderedDict[str, Any] = OrderedDict()
        self._attempts: WeakValueDictionary[str, _Attempt] = WeakValueDictionary()
        self._limiter, self._threads = FairLimiter(_MAX_CONCURRENT), FairLimiter(_MAX_CONCURRENT)

    async def compile(self, spec: GrammarSpec) -> Grammar:
        if isinstance(outcome := await self._matcher(spec), str) and spec.owners:
            outcome = await self._relaxed_matcher(spec, outcome)
        if isinstance(outcome, str):
            raise InvalidRequestError(f"{spec.param} cannot be enforced: {outcome}", spec.param)
        matcher, required = outcome.deep_copy(), spec.reply.tools.required
        # The tokens that begin a required call are markup, which can go into the prompt.
        start = await self._threads.run_sync(_take_forced, matcher) if required else ()
        return Grammar(matcher, start, required or spec.constraint is not None)

    async def _relaxed_matcher(self, spec: GrammarSpec, problem: str) -> LLMatcher | str:
        """Leave out the keywords at fault. A schema that is not strict never fails a request."""
        task = await self._threads.run_sync(spec.pruning_task)
        outcome: LLMatcher | str = problem
        if not isinstance(pruned := await self._cached(task, self._prune), str):
            left_out = [
                (o, path) for o, p in zip(spec.owners, pruned, strict=True) for path in p.removed
            ]
            if refused := [describe(owner, path) for owner, path in left_out if owner.strict]:
                return f"{refused[0]} is not supported in a strict schema ({problem})"
            if left_out:
                outcome = await self._matcher(
                    spec.relaxed(pruned), *(describe(*e) for e in left_out)
                )
        if isinstance(outcome, str) and not all(tool.strict for tool in spec.reply.tools.allowed):
            whole = f"the schemas of all the tools that are not strict, as {outcome}"
            outcome = await self._matcher(spec.loosest(), whole)
        return outcome

    async def _matcher(self, spec: GrammarSpec, *left_out: str) -> LLMatcher | str:
        written = await self._threads.run_sync(lambda: spec.written)

        async def compile_and_log(text: str) -> LLMatcher | str:
            if await _run_script("try", text) is None:
                return _CRASHED
            outcome = await trio.to_thread.run_sync(self._build, text, abandon_on_cancel=True)
            if (left := [*left_out, *written.left_out]) and not isinstance(outcome, str):
                logger.warning("a grammar does not enforce: %.2000s", "; ".join(left))
            return outcome

        # As a comment, so that two schemas which differ only in what is left out are both logged.
        comment = f"\n// {json.dumps(left_out)}" if left_out else ""
        return await self._cached(written.text + comment, compile_and_log)

    async def _prune(self, task: str) -> list[Pruned] | str:
        output = await _run_script("prune", task)
        return [Pruned(*each) for each in json.loads(output)] if output else _CRASHED

    async def _cached(self, text: str, work: Callable[[str], Awaitable[T | str]]) -> T | str:
        if len(text) > MAX_CHARACTERS:
            return f"its grammar has over {MAX_CHARACTERS} characters"
        if text in self._cache:
            self._cache.move_to_end(text)
            return cast("T | str", self._cache[text])
        # Requests that come together do the work once. If the first is cancelled, the next does.
        attempt = self._attempts.setdefault(text, _Attempt())
        async with self._limiter, attempt.lock:
            if attempt.outcome is None:
                with trio.move_on_after(MAX_SECONDS):
                    attempt.outcome = await work(text)
                    self._store(text, attempt.outcome)
            if attempt.outcome is None:  # this is not cached, as the machine may only be busy
                attempt.outcome = f"it took over {MAX_SECONDS} s to compile"
            return cast("T | str", attempt.outcome)

    def _build(self, text: str) -> LLMatcher | str:
        # The usual limits would end a reply at an object with 500 optional properties.
        limits = LLParserLimits(max_items_in_row=2**16, step_max_items=2**18, verbose_errors=False)
        matcher = LLMatcher(self.vocabulary.tokens, text, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only here
        return explain(matcher) if matcher.is_error() else matcher

    def _store(self, text: str, outcome: object) -> None:
        self._cache[text] = outcome
        while len(self._cache) > _CACHED or sum(map(len, self._cache)) > _CACHED_CHARACTERS:
            self._cache.popitem(last=False)


async def _run_script(task: str, text: str) -> bytes | None:
    """Its output, or None if it crashed."""
    program = Path(__file__).with_name("compile_check.py")
    check = await trio.run_process(
        [sys.executable, "-P", program, task, str(math.ceil(MAX_SECONDS) + 1)],
        stdin=text.encode(errors="replace"),
        capture_stdout=True,
        stderr=subprocess.DEVNULL,
        check=False,
        start_new_session=True,  # out of the reach of a Ctrl-C that is meant for the server
    )
    if check.returncode > 0:
        raise RuntimeError(f"{program} failed with the status {check.returncode}")
    return None if check.returncode else check.stdout


def _take_forced(matcher: LLMatcher) -> tuple[int, ...]:
    tokens = matcher.compute_ff_tokens()
    matcher.consume_tokens(tokens)
    return tuple(tokens)
