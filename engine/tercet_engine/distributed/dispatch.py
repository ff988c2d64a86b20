"""The front's queue. It gives each request to a replica, and moves it if that dies or leaves.

A request that moves is resumed from its tokens so far, so its lease notices nothing. This module
does no I/O.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import Any, NamedTuple

from tercet_engine.runtime import commands
from tercet_engine.runtime.commands import Command, Grant, Release, Report
from tercet_engine.scheduler.fair_queue import FairQueue
from tercet_engine.scheduler.routing import SeenPrefixes, choose_replica, prefix_keys
from tercet_engine.types.plan import ChunkResult, Failure, Output, Request, StepOutput
from tercet_engine.types.statistics import Statistics

_KILLED_TWO = Failure("two replicas failed in a step of this request")


class Start(NamedTuple):
    """A command for a replica, in place of `Add`."""

    request: Any
    credit: int
    is_suspect: bool


@dataclass(eq=False)
class _Entry:
    request: Any
    arrival: int
    credit: int
    tokens: list[int] = field(default_factory=list)
    replica: "Replica | None" = None
    resumed: int = 0
    """How many of its tokens came before its present replica."""
    scored: int = 0
    """How many of its prompt's logprobs have been delivered."""
    repeated: int = 0
    """Of those, how many its present replica has yet to send again."""
    cached_tokens: int = 0
    is_over: bool = False
    """It has ended, or been released. If a replica frees it before that, it goes to another."""
    is_suspect: bool = False
    """A replica died in one of its steps, and it has had no output since."""

    @property
    def is_paused(self) -> bool:
        return len(self.tokens) >= self.credit


class Replica:
    """What the front knows of one that is ready."""

    def __init__(self, send: Callable[[Any], None], max_running: int, blocks: int) -> None:
        self.send, self.max_running = send, max_running
        self.prefixes = SeenPrefixes(blocks)
        self.entries: dict[int, _Entry] = {}
        self.groups = Counter[int]()
        self.is_leaving = False
        self.report = Report(StepOutput(), (), (), False, Statistics(blocks_total=blocks), {})
        self.reported_at = 0.0
        self.last_steps = deque[Sequence[int]]([()], maxlen=2)  # two may overlap

    def has_room_for(self, group: int) -> bool:
        """A request's first reply takes the place of another's second, as in a scheduler."""
        count = len(self.entries if group in self.groups else self.groups)
        return count < self.max_running and not self.is_leaving


class Dispatcher:
    """`deliver` gets the reports that one step thread would have sent."""

    def __init__(self, deliver: Callable[[Report], None]) -> None:
        self.replicas: list[Replica] = []
        self._deliver = deliver
        self._entries: dict[int, _Entry] = {}
        self._waiting, self._arrivals = FairQueue[_Entry](), count()
        self._groups = Counter[int]()  # the replies that each has on replicas
        self._of_the_gone = Statistics()

    def statistics(self) -> Statistics:
        """Totals include those of the replicas that are gone."""
        unplaced = len(self._entries) - sum(len(each.entries) for each in self.replicas)
        own = replace(self._of_the_gone, waiting=unplaced)
        return sum((each.report.statistics for each in self.replicas), own)

    def handle(self, command: Command) -> None:
        match command:
            case commands.Add(requests, credit):
                for request in requests:
                    self._entries[request.id] = _Entry(request, next(self._arrivals), credit)
                    self._waiting.add(self._entries[request.id])
            case commands.Grant(request_id, credit):
                for entry in self._live([request_id]):
                    entry.credit = credit
                    if entry.replica:
                        entry.replica.send(Grant(request_id, credit - entry.resumed))
                    elif not (entry.is_paused or self._waiting.get(request_id)):
                        self._waiting.add(entry)
            case commands.MarkStalled(request_ids):
                for entry in self._live(request_ids):
                    if entry.replica and entry.is_paused:  # it is resumed when its reader is
                        entry.replica.send(Release([entry.request.id]))
            case commands.Release(request_ids):
                for entry in self._live(request_ids):
                    self._release(entry)
        self._dispatch()

    def join(self, replica: Replica) -> None:
        self.replicas.append(replica)
        self._dispatch()

    def hand_over(self, replica: Replica) -> None:
        """Its requests move as it frees them, after its present step."""
        replica.is_leaving = True
        replica.send(Release([*replica.entries]))

    def on_report(self, replica: Replica, report: Report) -> None:
        replica.report, replica.reported_at = report, time.perf_counter()
        if report.scheduled:
            replica.last_steps.append(report.scheduled)
        (outputs, tokens), entries = report.output, replica.entries
        for request_id, token_id in tokens.items():  # `_note` has seen each one's first token
            entries[request_id].tokens.append(token_id)
        self._waiting.charge_each([entries[request_id].request.client for request_id in tokens])
        if outputs:
            outputs = [self._note(entries[each.request_id], each) for each in outputs]
            report = report._replace(output=StepOutput(outputs, tokens))
        self._deliver(report)

    def on_freed(self, replica: Replica, request_id: int) -> None:
        self._take_back(replica, replica.entries[request_id])
        self._dispatch()

    def on_lost(self, replica: Replica) -> None:
        self.replicas.remove(replica)
        self._of_the_gone += replica.report.statistics.totals()
        scheduled, in_flight = replica.last_steps[-1], {*chain(*replica.last_steps)}
        for request_id, entry in [*replica.entries.items()]:
            if entry.is_suspect and scheduled == [request_id] and not entry.is_over:
                entry.is_over = True
                self._deliver(_report(outputs=[Output(request_id, None, _KILLED_TWO)]))
            entry.is_suspect |= request_id in in_flight
            self._take_back(replica, entry)
        self._dispatch()

    def _live(self, request_ids: Iterable[int]) -> list[_Entry]:
        entries = filter(None, map(self._entries.get, request_ids))
        return [entry for entry in entries if not entry.is_over]

    def _release(self, entry: _Entry) -> None:
        entry.is_over, request_id = True, entry.request.id
        if entry.replica:
            entry.replica.send(Release([request_id]))
            return
        if self._waiting.get(request_id):
            del self._waiting[request_id]
        self._forget(entry)

    def _note(self, entry: _Entry, output: Output[Any]) -> Output[Any]:
        """Keep what resuming needs. The result is as if the request had never moved."""
        entry.is_suspect = False
        if output.end:
            entry.is_over = True
        if type(result := output.result) is not ChunkResult:
            return output
        entry.tokens += [token.id for token in result.tokens]
        self._waiting.charge(entry.request.client, len(result.tokens))
        if scored := result.prompt_logprobs:
            new, entry.repeated = scored[entry.repeated :], max(entry.repeated - len(scored), 0)
            entry.scored += len(new)
            output = output._replace(result=result._replace(prompt_logprobs=new))
        if entry.resumed:
            return output._replace(cached_tokens=entry.cached_tokens)
        entry.cached_tokens = output.cached_tokens
        return output

    def _take_back(self, replica: Replica, entry: _Entry) -> None:
        request, entry.replica = entry.request, None
        del replica.entries[request.id]
        for groups in self._groups, replica.groups:
            groups[request.group] -= 1
            if not groups[request.group]:
                del groups[request.group]
        if entry.tokens:
            replica.prefixes.add(_keys(entry))
        if entry.is_over:
            self._forget(entry)
        elif not entry.is_paused:  # or it waits for its reader
            self._waiting.add(entry)
        self._waiting.stop(entry)  # last, so that its client keeps its counter

    def _forget(self, entry: _Entry) -> None:
        del self._entries[entry.request.id]
        self._deliver(_report(freed=[entry.request.id]))

    def _dispatch(self) -> None:
        while self._waiting and (entry := self._waiting.first(self._groups, ())):
            group = entry.request.group
            if not (loads := {r: len(r.entries) for r in self.replicas if r.has_room_for(group)}):
                return
            keys = _keys(entry)
            hits = {each: each.prefixes.hit(keys) for each in loads}
            replica = choose_replica(hits, loads)
            replica.prefixes.add(keys)
            self._start(entry, replica, hits[replica] / max(len(keys), 1))

    def _start(self, entry: _Entry, replica: Replica, cached_share: float) -> None:
        request = entry.request
        self._waiting.start(entry)
        self._waiting.charge(request.client, round(request.input_tokens * (1 - cached_share)))
        entry.replica, entry.resumed, entry.repeated = replica, len(entry.tokens), entry.scored
        replica.entries[request.id] = entry
        for groups in self._groups, replica.groups:
            groups[request.group] += 1
        portable = _portable(request, entry.tokens) if isinstance(request, Request) else request
        replica.send(Start(portable, entry.credit - entry.resumed, entry.is_suspect))


def _keys(entry: _Entry) -> list[int]:
    if not isinstance(request := entry.request, Request):
        return []
    return prefix_keys(request, [*request.sampling.resume_token_ids, *entry.tokens])


def _portable(request: Request, tokens: list[int]) -> Request:
    """The rest of the reply, without the two things that do not pickle."""
    missing: Any = None
    grammar, budget, sampling = request.grammar, request.thinking_budget, request.sampling
    if tokens:
        sampling = replace(sampling, n=1, resume_token_ids=(*sampling.resume_token_ids, *tokens))
    return replace(
        request,
        sampling=sampling,
        rescored_tokens=0 if tokens else request.rescored_tokens,
        grammar=grammar and grammar._replace(matcher=missing),
        thinking_budget=budget and budget._replace(token_bytes=missing),
    )


def _report(outputs: Iterable[Output[Any]] = (), freed: Iterable[int] = ()) -> Report:
    return Report(StepOutput([*outputs]), [*freed], (), False, Statistics(), {})
