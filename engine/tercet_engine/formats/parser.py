"""Splits a reply into text, reasoning and tool calls, as it comes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, TypeAlias

from tercet_engine.formats.call_parser import CallParser
from tercet_engine.formats.markdown import CodeTracker
from tercet_engine.formats.markup import words_of
from tercet_engine.formats.reader import CUT, END, MismatchError, Reader, Reading, Sink
from tercet_engine.formats.tool_calls import ToolCallFormat, XmlArguments
from tercet_engine.formats.tools import Tool, Tools
from tercet_engine.types.pieces import Delta, Reasoning, Text, ToolCall, ToolCallDelta
from tercet_engine.types.reasoning import AnswerTags, ReasoningTags

# Of a call's arguments. A short call that turns out to be malformed is then only ever text.
_HELD_CHARACTERS = 32


class CutOffCall(NamedTuple):
    """The text of a call whose arguments were being streamed when the reply was cut off."""

    text: str


Event: TypeAlias = Delta | CutOffCall


class OutputParser(Protocol):
    """Parses one reply. However the text is cut up, the events add up to the same."""

    in_reasoning: bool
    done: bool
    """Whether the reply has ended its turn, or has made a call and parallel calls are off."""

    def is_prose(self, text: str) -> bool:
        """Whether this text is sure to be only more of the answer or reasoning that has begun."""

    def feed(self, text: str) -> list[Event]: ...

    def finish(self, *, cut_off: bool) -> list[Event]: ...


class ParserConfig(Protocol):
    """How to parse the replies to one prompt."""

    @property
    def markup(self) -> str:
        """All the tags, as text. A special token in it has to survive detokenizing."""

    def parser(self) -> OutputParser: ...


class EventBuffer:
    """Collects events, and drops the whitespace around markup. `code` is given the text."""

    def __init__(self, code: CodeTracker) -> None:
        self.begun: set[type] = set()
        self._code = code
        self._events: list[Event] = []
        self._space = ""  # held back until it is known what follows
        self._after_markup = False

    def add_text(self, text: str) -> None:
        self._code.add(text)
        self._add_words(Text, text)

    def add_reasoning(self, text: str) -> None:
        self._add_words(Reasoning, text)

    def add(self, event: ToolCall | ToolCallDelta | CutOffCall) -> None:
        if isinstance(event, CutOffCall):
            event, self._space = CutOffCall(self._space + event.text), ""
        elif isinstance(event, ToolCall):
            self.begun.add(ToolCall)
            self.passed_markup()
        self._events.append(event)

    def add_whole(self, call: ToolCall) -> None:
        self._events += ToolCallDelta(call.name, ""), ToolCallDelta(None, call.arguments)
        self.add(call)

    def passed_markup(self) -> None:
        self._space, self._after_markup = "", True

    def take(self, *, last: bool = False) -> list[Event]:
        events, self._events = self._events, []
        keeps_space = last and self._space and ToolCall not in self.begun
        return [*events, Text(self._space)] if keeps_space else events

    def _add_words(self, kind: type[Text | Reasoning], text: str) -> None:
        text = self._space + text
        if self._after_markup and kind not in self.begun:
            text = text.lstrip() if kind is Reasoning else text.lstrip("\n")
        words = text.rstrip()
        self._space = text[len(words) :]
        if words:
            self.begun.add(kind)
            self._events.append(kind(words))


@dataclass(frozen=True)
class ReplyFormat:
    """A chat format, as it applies after one prompt."""

    reasoning: ReasoningTags | None
    calls: ToolCallFormat
    tools: Tools
    answers: Sequence[AnswerTags] = ()
    endings: Sequence[str] = ()
    constrained: bool = False
    continued: str = ""
    """The start of the reply, if the prompt has it."""

    @cached_property
    def markup(self) -> str:
        tags = [*(self.reasoning or ())[:2], *(tag for pair in self.answers for tag in pair)]
        calls = self.calls.markup if self.tools.offered else ""
        return " ".join([*map(str, tags), *self.endings, calls])

    @cached_property
    def allowed(self) -> dict[str, Tool]:
        return {tool.name: tool for tool in self.tools.allowed}

    @cached_property
    def call_openings(self) -> Sequence[str]:
        """What may open a call amid text."""
        calls = self.calls
        if not self.tools.offered:
            return []
        openings = [calls.opening] * (calls.trigger is not None) + [*calls.other_firsts]
        openings += [calls.reopening] if calls.reopening else []
        # A grammar knows only those, so any other would let a strict call pass unchecked.
        if self.constrained:
            return openings
        inner = calls.first.removeprefix(calls.trigger or "").strip()
        if isinstance(calls.arguments, XmlArguments) and inner.startswith("<"):
            openings.append(inner)  # Qwen3-Coder often leaves out `<tool_call>`
        return openings

    def parser(self) -> OutputParser:
        return ReplyParser(self)


class ReplyParser:
    """Reasoning that is never closed is still reasoning. What is not a whole call is text.

    So is a call in Markdown code.
    """

    def __init__(self, reply: ReplyFormat) -> None:
        self.in_reasoning = self.done = False
        self._reply = reply
        self._reader = Reader()
        self._awaited: Sequence[str] | None = None  # the markup that would end the present prose
        self._closings = [
            tags.closing for tags in reply.answers if reply.continued or not tags.opening
        ]
        self._code = CodeTracker(reply.calls.trigger or reply.calls.reopening or END)
        self._events = EventBuffer(self._code)
        if not (reply.constrained or reply.reasoning):  # a grammar sees only what is generated
            self._code.add(reply.continued)
        self._reading = self._read_reply()
        self.feed("")

    def is_prose(self, text: str) -> bool:
        unread = self._reader.text[self._reader.at :] + text
        stops = self._awaited
        return stops is not None and not any(stop.lstrip()[0] in unread for stop in stops)

    def feed(self, text: str) -> list[Event]:
        self._reader.text += text
        next(self._reading, None)
        return self._events.take()

    def finish(self, *, cut_off: bool) -> list[Event]:
        return self.feed(CUT if cut_off else END) + self._events.take(last=True)

    def _read_reply(self) -> Reading[None]:
        reader, reply = self._reader, self._reply
        if reply.reasoning and reply.reasoning.begun:
            yield from self._read_reasoning(reply.reasoning)
        yield from self._read_openings()
        while not self.done:
            # Only its first tag, as the rest of a closing may depend on what follows.
            closings = {words_of(tag)[0]: tag for tag in self._closings if tag}
            stops = *reply.call_openings, *closings, *reply.endings
            if (stop := (yield from self._read_prose(self._events.add_text, *stops))) is None:
                return
            goes_on = stop in closings and (yield from reader.peek(closings[stop]))
            if stop in reply.endings and not goes_on:
                self._events.passed_markup()
                self.done = True
            elif stop in closings:
                yield from reader.skip(closings[stop])
                self._pass_markup()
                yield from self._read_openings()
            elif self._code.in_code:
                self._events.add_text((yield from reader.read_exactly(1)))
            elif (yield from self._read_calls_after(stop)) and not self.done:
                yield from self._read_openings()

    def _read_prose(self, sink: Sink, *stops: str) -> Reading[str | None]:
        self._awaited = stops
        stop = yield from self._reader.read_until(sink, *stops)
        self._awaited = None
        return stop

    def _pass_markup(self) -> None:
        self._code.reset()
        self._events.passed_markup()

    def _read_openings(self) -> Reading[None]:
        """Read what may come only at the start, or after other markup."""
        reader, reply, tags = self._reader, self._reply, self._reply.reasoning
        while not self.done:
            has_text = Text in self._events.begun
            may_reason = not has_text or bool(reply.answers and reply.answers[0].opening)
            if tags and may_reason and (yield from reader.take(tags.opening)):
                yield from self._read_reasoning(tags)
            elif tags and may_reason and (yield from reader.take(tags.closing)):
                self._events.passed_markup()
            elif (yield from self._begins_bare_call()):
                if not (yield from self._read_calls_after(reply.calls.opening)):
                    return
            else:
                break
        for answer in reply.answers:
            # An opening with no tag in it, such as a word and a newline, could begin a longer word.
            take = reader.take_exactly if answer.opening.strip().isalnum() else reader.take
            if answer.opening and (yield from take(answer.opening)):
                self._closings.append(answer.closing)
                self._events.passed_markup()
                return
        for opening in [each.opening for each in (*reply.answers, tags) if each]:
            if _first_tag(opening) != opening and (yield from reader.peek(_first_tag(opening))):
                reader.skip_if_cut_off(opening)

    def _begins_bare_call(self) -> Reading[bool]:
        """In a format with no tag for calls."""
        calls = self._reply.calls
        if calls.trigger is not None or not self._reply.allowed or self._code.in_code:
            return False
        names = (calls.first + name + calls.middle for name in self._reply.allowed)
        starts = ["{", "[{"] if calls.name_is_in_json else names
        return (yield from self._reader.peek(*starts)) is not None

    def _read_calls_after(self, opening: str) -> Reading[bool]:
        parallel = self._reply.tools.parallel
        return self._read_calls(lambda calls: calls.read(opening, parallel=parallel))

    def _read_calls(self, read: Callable[[CallParser], Reading[None]]) -> Reading[bool]:
        """False if they turned out to be text."""
        reader, reply, is_streaming = self._reader, self._reply, False
        held: list[ToolCall | ToolCallDelta] = []

        def emit(event: ToolCall | ToolCallDelta) -> None:
            nonlocal held, is_streaming
            held.append(event)
            is_whole = isinstance(event, ToolCall)
            if is_whole or is_streaming or sum(len(e.arguments) for e in held) > _HELD_CHARACTERS:
                for each in held:
                    self._events.add(each)
                held, is_streaming = [], not is_whole

        calls = CallParser(reader, reply.calls, reply.allowed, emit)
        try:
            yield from read(calls)
        except MismatchError:
            if is_streaming and (yield from reader.take(CUT)):
                self._events.add(CutOffCall(reader.since(calls.start)))
            else:
                self._events.add_text(reader.since(calls.start))
            return False
        self._code.reset()
        self.done = not reply.tools.parallel
        return True

    def _read_reasoning(self, tags: ReasoningTags) -> Reading[None]:
        reader, events = self._reader, self._events
        self.in_reasoning = True
        events.passed_markup()
        openings = self._reply.call_openings
        closing = _first_tag(tags.closing)
        while stop := (yield from self._read_prose(events.add_reasoning, closing, *openings)):
            if stop == closing:
                yield from reader.skip(tags.closing)
                break
            start = reader.at
            if calls := (yield from self._read_last_calls()):
                for call in calls if self._reply.tools.parallel else calls[:1]:
                    events.add_whole(call)
                break
            if reader.at_end:  # or each later tag would be read to the end again
                openings = ()
            # The closing tag may be in what looked like an argument.
            read, reader.at = reader.since(start).partition(closing.strip())[0], start
            events.add_reasoning((yield from reader.read_exactly(max(len(read.rstrip()), 1))))
        self.in_reasoning = False
        events.passed_markup()

    def _read_last_calls(self) -> Reading[list[ToolCall]]:
        """Calls within reasoning count only if they end the reply: the model forgot to close it."""
        reader, reply, events = self._reader, self._reply, list[ToolCall | ToolCallDelta]()
        try:
            while opening := (yield from reader.peek(*reply.call_openings)):
                calls = CallParser(reader, reply.calls, reply.allowed, events.append)
                yield from calls.read(opening, parallel=True)
            yield from reader.expect(END)
        except MismatchError:
            return []
        return [event for event in events if isinstance(event, ToolCall)]


def _first_tag(markup: str) -> str:
    """Markup of several tokens is known by its first, as a reply may end within it."""
    first, *rest = words_of(markup) or [""]
    return first if rest and first.startswith("<|") else markup
