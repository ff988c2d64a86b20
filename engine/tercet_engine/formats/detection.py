"""Works out how a model writes its turn, by comparing what its template makes of samples."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from itertools import product

from tercet_engine.formats.call_detection import call_format_of
from tercet_engine.formats.known_formats import REASONING_TAGS
from tercet_engine.formats.markup import Splitter, words_of
from tercet_engine.formats.parser import ReplyFormat
from tercet_engine.formats.response_template import REASONING_FIELDS
from tercet_engine.formats.samples import (
    ANSWER,
    ANSWERED,
    ARGUMENTS,
    NAMES,
    THOUGHT,
    TOOLS,
    Samples,
    calling,
    result,
    say,
)
from tercet_engine.formats.tool_calls import ToolCallFormat
from tercet_engine.formats.tools import Tools
from tercet_engine.types.pieces import Text, ToolCall
from tercet_engine.types.reasoning import AnswerTags, ReasoningTags

_SIDES = {"begin", "start", "open", "prefix", "end", "close", "suffix"}
*_, _LAST_VALUE = map(str, ARGUMENTS.values())


class Detector:
    """A turn is a header, maybe reasoning, an answer or calls, and an ending."""

    def __init__(self, samples: Samples, splitter: Splitter, known: ReasoningTags | None) -> None:
        """`known` is the reasoning's tags, if a table or the checkpoint has given them."""
        self._samples = samples
        self._splitter = splitter
        self.generation_prompt = samples.after_question()
        self.reasoning = known
        self.reasoning_key = REASONING_FIELDS[0]
        self.end_tags: list[str] = []
        """Those with which the model ends its turn."""
        earlier = samples.after_question(ANSWERED, say("user", "Hi"))
        before, _, after = earlier.partition(ANSWER)
        self._find_reasoning(self._own_part(before))
        opening = self._without_reasoning(self._own_part(before)).lstrip("\n") if after else ""
        last = samples.last_turn(ANSWERED).partition(ANSWER)[2]
        self.answer = self._find_ending(opening if opening.strip() else "", last, after)
        self.calls = self._find_calls() if samples.writes_calls else None
        """None unless the parser, given this format, reads back what the template wrote."""

    def _own_part(self, text: str) -> str:
        """What the model itself writes of a turn that the template has written."""
        header = self._splitter.common_prefix(self.generation_prompt, text)
        own, tags = text.removeprefix(header), self._splitter.tags(self.generation_prompt)
        # A generation prompt may have an instruction before the last tag of its header.
        return own.removeprefix(tags[-1]) if tags and header != self.generation_prompt else own

    def _without_reasoning(self, own: str) -> str:
        if self.reasoning is None:
            return own
        opening, closing, _ = self.reasoning
        if closing in own:
            return own.partition(closing)[2]
        return own.replace(opening, "", 1)

    def _find_reasoning(self, before_answer: str) -> None:
        for turn, key in product([ANSWERED, calling(ARGUMENTS)], REASONING_FIELDS):
            written = self._samples.last_turn({**turn, key: THOUGHT})
            before, found, after = written.partition(THOUGHT)
            if found and (marker := ANSWER if turn["content"] else NAMES[0]) in after:
                self.reasoning_key, after = key, after.partition(marker)[0]
                known = self.reasoning
                # The samples outrank the table, which may match a tag that is only mentioned.
                if known is None or (known in REASONING_TAGS and known.closing not in after):
                    opening = before_answer if turn["content"] else ""
                    self.reasoning = self._reasoning_tags(before, after, opening) or known
                return

    def _reasoning_tags(self, before: str, after: str, before_answer: str) -> ReasoningTags | None:
        after, answer_opening = after.strip(), before_answer.strip()
        if not (tags := self._splitter.tags(after)):
            return None
        if answer_opening and after.endswith(answer_opening) and after != answer_opening:
            closing = after.removesuffix(answer_opening).strip()
        else:
            closing = self._first_tag(after[after.index(tags[0]) :])
        opening = self._own_part(before).lstrip("\n").rstrip()
        if not opening:  # the generation prompt has it
            pieces, its = self._splitter.split(before.rstrip()), self._splitter.split(closing)
            opening = "".join(pieces[-3 if len(its) == 3 and pieces[-2:-1] == its[1:2] else -1 :])
        return ReasoningTags(opening, closing) if self._splitter.tags(opening) else None

    def _first_tag(self, text: str) -> str:
        """A tag may be spelled as a word between two tokens: `<|close|>think<|sep|>`."""
        pieces = self._splitter.split(text)[:3]
        is_triple = len(pieces) == 3 and pieces[1].isalpha() and self._splitter.tags(pieces[2])
        return "".join(pieces if is_triple else pieces[:1])

    def _find_ending(self, opening: str, last: str, earlier: str) -> AnswerTags:
        """`last` follows an answer that ends the sample, and `earlier` one that does not."""
        inner = opening + "".join(self.reasoning[:2]) if self.reasoning else opening
        text = last if self._splitter.tags(last) else earlier
        end = self._first_foreign_tag(text, inner)
        closing = text.partition(end)[0] if end else last
        if end and (opening or not closing.strip()):  # a tag that comes later is another turn's
            self.end_tags.append(end)
        elif opening:  # the tag that closes each message also ends the turn
            self.end_tags += self._splitter.tags(closing)[:1]
        return AnswerTags(opening, closing.strip() if opening else "")

    def _first_foreign_tag(self, text: str, markup: str) -> str | None:
        """The first tag that is not in the markup, and closes none that is."""
        own = {_subject(tag) for tag in self._splitter.tags(markup)}
        return next((tag for tag in self._splitter.tags(text) if _subject(tag) not in own), None)

    def _find_calls(self) -> ToolCallFormat | None:
        count = 1 if self._samples.rules.one_call_per_turn else 2
        turn, end = self._calls_turn(count)
        with suppress(ValueError):
            found = call_format_of(turn, self._splitter)
            parser = ReplyFormat(None, found, Tools(TOOLS)).parser()
            events = parser.feed(turn) + parser.finish(cut_off=False)
            expected = [ToolCall(name, json.dumps(ARGUMENTS)) for name in NAMES[:count]]
            if [event for event in events if isinstance(event, Text | ToolCall)] == expected:
                self.end_tags += [end] if end and end not in self.end_tags else []
                return replace(found, sorts_arguments=self._sorts_arguments())
        return None

    def _calls_turn(self, count: int) -> tuple[str, str | None]:
        """From the first markup of the calls to their last, and the tag that ends such a turn."""
        turn = calling(*[ARGUMENTS] * count)
        before, name, after = self._samples.last_turn(turn).partition(NAMES[0])
        before = self._without_empty_answer(self._without_reasoning(self._own_part(before)))
        calls, value, tail = (before.lstrip("\n") + name + after).rpartition(_LAST_VALUE)
        # Some templates begin the next turn whatever comes before it.
        ends = {*self.end_tags, *self._splitter.tags(self.generation_prompt)}
        end = next((t for t in self._splitter.tags(tail) if t in ends and t not in calls), None)
        end = end or next((tag for tag in self.end_tags if tag in tail), None)
        if end is None:
            # Some models end such a turn with the tag that opens the results.
            answered = self._samples.after_question(turn, *map(result, range(count)))
            gap = answered.rpartition(_LAST_VALUE)[2].partition(result()["content"])[0]
            # An opening tag with an attribute, as in `<function=name>`, has another subject.
            end = self._first_foreign_tag(re.sub(r"</[^<>]*>", "", tail + gap), calls)
        return calls + value + (tail.partition(end)[0] if end else tail).rstrip(), end

    def _without_empty_answer(self, own: str) -> str:
        opening, closing = self.answer
        if not (opening and own.lstrip("\n").startswith(opening)):
            return own
        rest = own.lstrip("\n").removeprefix(opening)
        ends = self.reasoning.closing if self.reasoning else "", self._first_tag(closing)
        return rest.removeprefix(next((end for end in ends if end and rest.startswith(end)), ""))

    def _sorts_arguments(self) -> bool:
        text = self._samples.last_turn(calling(dict(reversed(ARGUMENTS.items()))))
        return text.find(min(ARGUMENTS)) < text.find(max(ARGUMENTS))


def _subject(tag: str) -> tuple[str, ...]:
    """What an opening tag and its closing tag have in common."""
    words = tuple(word for word in re.findall(r"[^\W_]+", tag.lower()) if word not in _SIDES)
    return words or words_of(tag)
