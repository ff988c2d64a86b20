"""Compiles grammars off the event loop, within a time limit, and caches them."""

import json
import logging
import math
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import trio
from cachetools import LRUCache
from llguidance import LLMatcher

from tercet_engine.fair_limiter import FairLimiter, current_client
from tercet_engine.grammar.compile_check import LIMITS
from tercet_engine.grammar.document import SchemaDocument
from tercet_engine.grammar.lark_grammar import Excerpts, write_grammar
from tercet_engine.grammar.rules import TooLargeError
from tercet_engine.grammar.spec import GrammarSpec
from tercet_engine.grammar.vocabulary import GrammarVocabulary, explain
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.plan import Grammar

logger = logging.getLogger(__name__)

MAX_SECONDS = 5
_CACHED = 128
_CACHED_CHARACTERS = 2**22  # a compiled grammar takes a few hundred times its source's size
_MAX_CONCURRENT = 2
_MAX_NAMED = 10  # keywords, in an error
_CRASHED = "it is too large, or nested too deeply"

_Key = tuple[str, str, bytes]  # the tenant, its cache salt, and the spec's digest


class _Outcome(NamedTuple):
    matcher: LLMatcher | None = None
    problem: str = ""
    """Why there is no matcher."""
    unenforced: tuple[str, ...] = ()
    source: str = ""
    refused_param: str = ""
    """Set if the problem is a strict schema's keyword."""
    takes_drafts: bool = True

    def size(self) -> int:
        """Its room in the cache. A minimum limits the number of entries too."""
        characters = len(self.source) + sum(map(len, self.unenforced))
        return max(characters, _CACHED_CHARACTERS // _CACHED)


class _Attempt:
    def __init__(self) -> None:
        self.lock = trio.Lock()
        self.outcome: _Outcome | None = None


class GrammarCompiler:
    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self.vocabulary = vocabulary
        self._cache = LRUCache[_Key, _Outcome](_CACHED_CHARACTERS, _Outcome.size)
        self._attempts: WeakValueDictionary[_Key, _Attempt] = WeakValueDictionary()
        self._limiter, self._threads = FairLimiter(_MAX_CONCURRENT), FairLimiter(_MAX_CONCURRENT)

    async def compile(self, spec: GrammarSpec) -> Grammar:
        outcome, unenforced = await self._cached(spec), list[str]()
        if outcome.problem and not outcome.refused_param and spec.loose_tools:
            # A tool that is not strict never fails a request.
            unenforced += [f"parameters in the tool {tool.name}" for tool in spec.loose_tools]
            outcome = await self._cached(spec.loosest())
        if outcome.matcher is None:
            param = outcome.refused_param or ("constraint" if spec.constraint else "tools")
            raise InvalidRequestError(f"{param} cannot be enforced: {outcome.problem}", param)
        matcher, required = outcome.matcher.deep_copy(), spec.reply.tools.required
        # The tokens that begin a required call are markup, which can go into the prompt.
        start = await self._threads.run_sync(_take_forced, matcher) if required else ()
        covers_reply = required or spec.constraint is not None
        left_out = *outcome.unenforced, *unenforced
        return Grammar(matcher, start, covers_reply, left_out, outcome.source, outcome.takes_drafts)

    async def rebuild(self, grammar: Grammar) -> Grammar:
        """With a matcher of this process's own. Another process has checked its source."""
        client = current_client()
        key = client.tenant, client.cache_salt, grammar.source.encode(errors="replace")
        if (outcome := self._cache.get(key)) is None:
            outcome = await self._threads.run_sync(self._build, grammar.source)
            with suppress(ValueError):  # it is larger than the whole cache
                self._cache[key] = outcome
        assert outcome.matcher, outcome.problem
        matcher = outcome.matcher.deep_copy()
        matcher.consume_tokens([*grammar.forced_prefix])
        return grammar._replace(matcher=matcher)

    async def _cached(self, spec: GrammarSpec) -> _Outcome:
        client = current_client()  # a hit shows in the timing, so tenants share no entries
        key = client.tenant, client.cache_salt, await self._threads.run_sync(spec.digest)
        if key in self._cache:
            return self._cache[key]
        # Requests that come together do the work once. If the first is cancelled, the next does.
        attempt = self._attempts.setdefault(key, _Attempt())
        async with self._limiter, attempt.lock:
            if attempt.outcome is None:
                try:
                    attempt.outcome = await self._compile_what_can_be(spec)
                    with suppress(ValueError):  # it is larger than the whole cache
                        self._cache[key] = attempt.outcome
                except trio.TooSlowError:  # this is not cached, as the machine may only be busy
                    attempt.outcome = _Outcome(problem=f"it took over {MAX_SECONDS} s to compile")
            return attempt.outcome

    async def _compile_what_can_be(self, spec: GrammarSpec) -> _Outcome:
        """Leave out the keywords that cannot be enforced, or refuse those of a strict schema."""
        documents = await self._threads.run_sync(spec.documents)
        strict = [document for document in documents.values() if document.strict]
        outcome, excerpts = await self._try(spec, documents)
        if strict and "Unsatisfiable" in outcome.problem:
            # A part that no value fits may be only one option, which shows in the whole schema.
            for document in strict:
                document.needs_llguidance = True
            outcome, excerpts = await self._try(spec, documents)
        has_changed = outcome.problem and excerpts and await self._leave_out_faults(excerpts)
        if refused := next((document for document in strict if document.unenforced), None):
            return _refusal(refused, outcome.problem)
        if has_changed:
            outcome, _ = await self._try(spec, documents)
        unenforced = [keyword for each in documents.values() for keyword in each.unenforced]
        if unenforced and outcome.matcher:
            logger.warning("a grammar does not enforce: %.2000s", "; ".join(unenforced))
        return outcome._replace(unenforced=tuple(unenforced))

    async def _try(
        self, spec: GrammarSpec, documents: Mapping[str, SchemaDocument]
    ) -> tuple[_Outcome, Excerpts]:
        try:
            text, excerpts = await self._threads.run_sync(write_grammar, spec, documents)
        except TooLargeError as error:
            return _Outcome(problem=str(error)), []
        except UnicodeError:
            return _Outcome(problem="a pattern holds half a surrogate pair"), []
        except RecursionError:
            return _Outcome(problem=_CRASHED), []
        with trio.fail_after(MAX_SECONDS):
            if await _run_script("try", text) is None:
                return _Outcome(problem=_CRASHED), excerpts
            outcome = await trio.to_thread.run_sync(self._build, text, abandon_on_cancel=True)
        return outcome, excerpts

    async def _leave_out_faults(self, excerpts: Excerpts) -> bool:
        """Whether llguidance refuses any keyword. It tries each excerpt alone, to be linear."""

        def tasks() -> list[str]:
            return [json.dumps([e.schema, [*e.sources], its.strict]) for its, e in excerpts]

        def leave_out(output: bytes) -> bool:
            faults = dict(zip(distinct, json.loads(output), strict=True))
            for (document, excerpt), text in zip(excerpts, texts, strict=True):
                for path in faults[text]:
                    document.leave_out(excerpt.sources[tuple(path)], path[-1])
            return any(faults.values())

        distinct = dict.fromkeys(texts := await self._threads.run_sync(tasks))
        with trio.fail_after(MAX_SECONDS):
            output = await _run_script("find", f"[{','.join(distinct)}]")
        return bool(output) and await self._threads.run_sync(leave_out, output)

    def _build(self, text: str) -> _Outcome:
        matcher = LLMatcher(self.vocabulary.tokens, text, log_level=0, limits=LIMITS)
        allowed = matcher.compute_logit_bias()  # some faults show only here
        if matcher.is_error():
            return _Outcome(problem=explain(matcher))
        trial, first_allowed = matcher.deep_copy(), len(allowed) - len(allowed.lstrip(b"\0"))
        takes_drafts = trial.consume_token(first_allowed) and trial.rollback(1)
        return _Outcome(matcher, source=text, takes_drafts=takes_drafts)


def _refusal(document: SchemaDocument, cause: str) -> _Outcome:
    named = "; ".join([*document.unenforced][:_MAX_NAMED])
    problem = f"{named} is not supported in a strict schema" + (f" ({cause})" if cause else "")
    return _Outcome(problem=problem, refused_param="tools" if document.tool else "constraint")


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
