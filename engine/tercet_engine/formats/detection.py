"""Works out how a model writes its turn, by comparing what its template makes of samples."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

from tercet_engine.formats.known_formats import REASONING_TAGS
from tercet_engine.formats.markup import INDEX, KEY, NAME, WORD, Splitter, words_of
from tercet_engine.formats.parser import ReplyFormat
from tercet_engine.formats.response_template import REASONING_FIELDS
from tercet_engine.formats.samples import (
    ANSWER,
    ANSWERED,
    ARGUMENTS,
    ASKED,
    ASKED_AGAIN,
    NAMES,
    SYSTEM,
    THOUGHT,
    TOOLS,
    Samples,
    calling,
    result,
    say,
)
from tercet_engine.formats.tool_calls import KeywordArguments, ToolCallFormat, XmlArguments
from tercet_engine.formats.tools import Tools
from tercet_engine.types.pieces import Text, ToolCall
from tercet_engine.types.reasoning import AnswerTags, ReasoningTags

_SIDES = {"begin", "start", "open", "prefix", "end", "close", "suffix"}
_KEY_A, _KEY_B, _KEY_C, _ = ARGUMENTS
_FIRST, _NUMBER, _, _LAST = map(str, ARGUMENTS.values())
_ID = re.compile(r"call_sampleid(one|two)|\b(?=[0-9a-f]*\d)[0-9a-f]{9}\b")
_ID_AFTER = f', "id": "{WORD}"'
_JSON = re.compile(rf'\{{\s*"{_KEY_A}"\s*:.*"{_LAST}"\s*\}}', re.DOTALL)
_KEYWORDS = re.compile(
    rf"(?P<open>[({{])\s*{_KEY_A}(?P<assign>\s*[=:]\s*)(?P<quote>\S+?){_FIRST}(?P=quote)"
    rf"(?P<separator>\s*,\s*){_KEY_B}.*{_LAST}(?P=quote)\s*(?P<close>[)}}])",
    re.DOTALL,
)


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
            found = _call_format_of(turn, self._splitter)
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
        calls, value, tail = (before.lstrip("\n") + name + after).rpartition(_LAST)
        # Some templates begin the next turn whatever comes before it.
        ends = {*self.end_tags, *self._splitter.tags(self.generation_prompt)}
        end = next((t for t in self._splitter.tags(tail) if t in ends and t not in calls), None)
        end = end or next((tag for tag in self.end_tags if tag in tail), None)
        if end is None:
            # Some models end such a turn with the tag that opens the results.
            answered = self._samples.after_question(turn, *map(result, range(count)))
            gap = answered.rpartition(_LAST)[2].partition(result()["content"])[0]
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


def _call_format_of(turn: str, splitter: Splitter) -> ToolCallFormat:
    """From one sample call or two. It raises `ValueError` if their syntax is not known."""
    turn = _ID.sub(WORD, turn)
    turn, optional_id = turn.replace(_ID_AFTER, ""), _ID_AFTER * (_ID_AFTER in turn)
    turn = "".join(INDEX if piece in ("0", "1", "2") else piece for piece in splitter.split(turn))
    first, rest = turn.split(NAMES[0], 1)
    one, has_two, two = rest.replace(NAMES[0], NAME).partition(NAMES[1])
    middle, arguments, after = _split_call(one, splitter)
    last = _split_call(two.replace(NAMES[1], NAME), splitter)[2] if has_two else after
    return ToolCallFormat(
        first=first,
        middle=middle,
        between=after if has_two else None,
        last=last,
        arguments=arguments,
        optional_id=optional_id,
    )


def _split_call(
    text: str, splitter: Splitter
) -> tuple[str, XmlArguments | KeywordArguments | None, str]:
    """From after a tool's name: the markup before the arguments, their syntax, and the rest."""
    if found := _JSON.search(text):
        return text[: found.start()], None, text[found.end() :]
    if found := _KEYWORDS.search(text):
        quote = "" if found["quote"] in ('"', "'") else found["quote"]
        brackets = found["open"] + found["close"]
        keywords = KeywordArguments(brackets, found["assign"], found["separator"], quote)
        return text[: found.start()], keywords, text[found.end() :]
    return _split_xml(text, splitter)


def _split_xml(text: str, splitter: Splitter) -> tuple[str, XmlArguments, str]:
    marks = _KEY_A, _FIRST, _KEY_B, _NUMBER, _KEY_C, "(?:true|True)", _LAST
    if not (found := re.fullmatch("(.*?)".join(["", *marks, ""]), text, re.DOTALL)):
        raise ValueError
    head, middle, gap, of_number, _, of_boolean, _, tail = (
        re.sub("|".join(ARGUMENTS), KEY, part) for part in found.groups()
    )
    after = splitter.common_prefix(gap, tail)
    before = splitter.common_suffix(head, gap.removeprefix(after))
    if not (before.strip() and after.strip()):
        raise ValueError
    # Some formats name each value's type.
    pairs = zip(splitter.split(of_number), splitter.split(of_boolean), strict=True)
    json_middle = "".join(one if one == other else WORD for one, other in pairs)
    separator = gap.removeprefix(after).removesuffix(before)
    xml = XmlArguments(
        before, middle, after, separator, None if json_middle == middle else json_middle
    )
    return head.removesuffix(before), xml, tail.removeprefix(after)


@dataclass(frozen=True, kw_only=True)
class Delimiters:
    """A template's tags, sorted by who may write them. Each may be a token, or plain text."""

    turns: frozenset[str]
    """The tags that open and end turns, and those around tool results."""
    of_assistant: frozenset[str]
    """Those of reasoning and of calls, which have a meaning within a turn."""
    of_system: frozenset[str]
    """Those too, and the ones that instructions about tools and thinking use."""
    result_ends: frozenset[str]
    plain_turns: frozenset[str]
    """The tags of turns that are not tokens, such as Zephyr's `<|user|>`."""
    labels: frozenset[str]
    """If a turn needs no tag, a pattern for each text that opens one, such as `User:`."""


def find_delimiters(
    samples: Samples,
    added_tokens: Collection[str],
    reasoning: ReasoningTags | None,
    reply_markup: str,
    end_tags: Collection[str],
) -> Delimiters:
    """`reply_markup` is all that the model writes around its answer and its calls."""
    splitter = Splitter(added_tokens)

    def tags(*texts: str) -> frozenset[str]:
        return frozenset(tag for text in texts for tag in splitter.tags(text))

    gaps = _gaps(samples.after_question(ANSWERED, ASKED_AGAIN))
    to_answer, to_user, *_ = *gaps, ""
    around_system = _gaps(samples.render([SYSTEM, ASKED]))[:-1]
    turn = calling({}) if samples.writes_calls else ANSWERED
    before, _, after = samples.after_question(turn, result()).partition(result()["content"])
    to_result, from_result = _gaps(before)[-1], _gaps(after)[0]

    thought = reasoning[:2] if reasoning else ()
    inner = tags(reply_markup, *thought)
    # Templates write `<think>` in a turn's header. A closing of several tags is a header itself.
    headers = tags(*gaps, *end_tags) - tags(*(text for text in thought if len(tags(text)) == 1))
    results = tags(to_result, from_result) - inner - headers
    system = tags(*around_system) - inner
    # Where results are within a user's turn, their own tags open no turn.
    within_turn = results if tags(to_user) & headers <= tags(to_result) else frozenset()
    instructions = tags(samples.prompt_with_tools) - system
    plain = (headers - inner).difference(added_tokens)
    is_untagged = to_user and not (tags(to_answer) & headers and tags(to_user) & headers)
    labelled = (to_answer, to_user, *around_system[:1]) if is_untagged else ()
    labels = (_label(splitter.after_tags(gap), "\n" in to_answer) for gap in labelled)
    return Delimiters(
        turns=headers | results | system,
        of_assistant=inner - headers,
        of_system=(inner | within_turn | instructions) - headers,
        result_ends=tags(from_result) & results,
        # Beside tokens, a plain tag in a system prompt is only part of its prose.
        plain_turns=(plain and plain | system | (results - within_turn)).difference(added_tokens),
        labels=frozenset(filter(None, labels)),
    )


def _gaps(prompt: str) -> list[str]:
    """What the template wrote around the samples' texts."""
    return re.split(r"sample_\w+", prompt)


def _label(gap: str, begins_line: bool) -> str | None:
    label = gap.strip().rpartition("\n")[2]
    is_distinct = re.search(r"\w", label) and re.search(r"[^\w\s]", label)  # not just a word
    return "^" * begins_line + re.escape(label) if is_distinct else None
