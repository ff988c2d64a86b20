"""Reads gpt-oss's replies, in which a header says what each message is.

The model sometimes garbles a header, so a header is searched for the words that matter.
"""

import re
from itertools import product

from tercet_engine.formats.known_formats import HARMONY_REASONING
from tercet_engine.formats.parser import OutputParser, ReplyFormat, ReplyParser
from tercet_engine.formats.reader import CUT, END, Reading
from tercet_engine.types.pieces import Text

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_HEADER_TAGS = _START, _CHANNEL, "<|constrain|>", _MESSAGE
_WORDS = "analysis", "commentary", "final", "assistant"
_HEADER_STARTS = [  # up to two of a header's words may have lost their tags
    " ".join([*words, tag])
    for count in range(3)
    for words in product(_WORDS, repeat=count)
    for tag in (*_HEADER_TAGS, "to=")
]
_OTHER_TURNS = [_START + role for role in ("user", "system", "developer", "functions")]

_ANY_TAG = re.compile("|".join(map(re.escape, _HEADER_TAGS)))
_ANY_CHANNEL = re.compile("analysis|commentary|final", re.IGNORECASE)
_RECIPIENT = re.compile(r"(?<![^\s\w])to=(?!assistant)(?:functions\.([\w.:/@-]+)|\w)")
_LEADING_WORDS = re.compile(rf"(?:\s*(?:{'|'.join(_WORDS)}|to=[\w.:/@-]*|json)[?:]*)*\s*")


class HarmonyReply(ReplyFormat):
    def parser(self) -> OutputParser:
        return _HarmonyParser(self)


class _HarmonyParser(ReplyParser):
    def _read_reply(self) -> Reading[None]:
        reader, reply = self._reader, self._reply
        if (is_reasoning := bool(reply.reasoning and reply.reasoning.begun)) or reply.continued:
            yield from self._read_body(is_reasoning=is_reasoning)
        while not (self.done or (yield from reader.peek(END, CUT))):
            has_ended = yield from reader.take(_END)
            if (yield from reader.peek(*_OTHER_TURNS)):
                self.done = True
            elif (yield from reader.peek(*_HEADER_STARTS)):
                yield from self._read_message()
            elif has_ended and Text in self._events.begun:
                self.done = True
            else:
                for start in _HEADER_STARTS:
                    reader.skip_if_cut_off(start)
                yield from self._read_body(is_reasoning=False)

    def _read_message(self) -> Reading[None]:
        self._pass_markup()
        header = yield from self._read_to(_MESSAGE, _END)
        if not (yield from self._reader.take(_MESSAGE)):
            yield from self._add_bare_header(header)
        elif recipient := _RECIPIENT.search(header):
            if not (yield from self._read_calls(lambda calls: calls.read_one(recipient[1]))):
                yield from self._read_body(is_reasoning=False)
        elif channel := _channel_in(header):
            yield from self._read_body(is_reasoning=channel == "analysis")
        else:
            yield from self._add_whole((yield from self._read_to(_START, _CHANNEL, _END)), None)

    def _read_body(self, *, is_reasoning: bool) -> Reading[None]:
        reader, self.in_reasoning = self._reader, is_reasoning
        add = self._events.add_reasoning if is_reasoning else self._events.add_text
        while (tag := (yield from self._read_prose(add, *_HEADER_TAGS, _END))) not in (None, _END):
            if self._code.in_code:
                add(tag)
            elif tag in (_START, _CHANNEL):
                break
            yield from reader.take(tag)
        if is_reasoning:
            yield from reader.take(HARMONY_REASONING.closing)
        self.in_reasoning = False
        if tag or is_reasoning:
            self._pass_markup()

    def _read_to(self, *tags: str) -> Reading[str]:
        parts: list[str] = []
        yield from self._reader.read_until(parts.append, *tags)
        return _ANY_TAG.sub(" ", "".join(parts))

    def _add_bare_header(self, header: str) -> Reading[None]:
        """The model left out `<|message|>`, so a message may follow the header's own words."""
        rest = _LEADING_WORDS.sub("", header, count=1)
        is_cut_word = len(rest.split()) < 2 and (yield from self._reader.peek(CUT))
        if re.search(r"\w", rest) and not is_cut_word:
            yield from self._add_whole(rest, _channel_in(header.removesuffix(rest)))

    def _add_whole(self, text: str, channel: str | None) -> Reading[None]:
        """Where the channel does not say, only the last message is the answer."""
        is_last = yield from self._reader.peek(END, CUT, _END + END, _END + CUT)
        is_answer = channel == "final" or (is_last and channel != "analysis")
        (self._events.add_text if is_answer else self._events.add_reasoning)(text)
        self._pass_markup()


def _channel_in(header: str) -> str | None:
    """The last that it names."""
    return next(map(str.lower, reversed(_ANY_CHANNEL.findall(header))), None)
