"""Reads tool calls in any format, and passes on their arguments as JSON while they come."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress

from tercet_engine.formats.literals import LiteralReader, to_json
from tercet_engine.formats.markup import words_of
from tercet_engine.formats.reader import CUT, END, NAME_CHARACTERS, MismatchError, Reader, Reading
from tercet_engine.formats.tool_calls import ToolCallFormat, XmlArguments
from tercet_engine.formats.tools import Tool
from tercet_engine.formats.xml_arguments import ArgumentType, argument_type_in, read_value
from tercet_engine.types.pieces import ToolCall, ToolCallDelta

_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_XML_KEY = re.compile(rf'[^<>"\n{END}{CUT}]*')
_LONGEST_KEYWORD = len("null")  # until a value is longer, it may not be a string


class CallParser:
    """Reads one run of calls. It raises `MismatchError` at the first that it cannot read."""

    def __init__(
        self,
        reader: Reader,
        call_format: ToolCallFormat,
        tools: Mapping[str, Tool],
        emit: Callable[[ToolCall | ToolCallDelta], None],
    ) -> None:
        self.start = reader.at
        """Where the call that is being read began."""
        self._reader = reader
        self._format = call_format
        self._tools = tools
        self._emit = emit
        self._literals = LiteralReader(reader, getattr(call_format.arguments, "quote", ""))
        self._name = ""
        self._fragments: list[str] = []

    def read(self, opening: str, *, parallel: bool) -> Reading[None]:
        reader, call_format = self._reader, self._format
        yield from reader.take(opening)
        in_list = call_format.name_is_in_json and (yield from reader.take("["))
        while True:
            self._name, self._fragments = "", []
            yield from self._json_call() if call_format.name_is_in_json else self._call()
            self._end_call()
            if not (yield from self._has_next()):
                break
            if not parallel:
                return
            self.start = reader.at
        yield from reader.skip("]" * in_list + call_format.closing)

    def read_one(self, name: str | None) -> Reading[None]:
        """Only a call's arguments, where its name and its markup have been read."""
        self._set_name(name)
        yield from self._arguments()
        self._end_call()

    def _end_call(self) -> None:
        # The closing brace waits until now, so that an unfinished call is never valid JSON.
        self._send("}")
        self._emit(ToolCall(self._name, "".join(self._fragments)))

    def _has_next(self) -> Reading[bool]:
        reader, call_format = self._reader, self._format
        separated = call_format.separator and (yield from reader.take(call_format.separator))
        if not call_format.name_is_in_json:
            return bool(separated)
        if not separated:
            yield from reader.take(",", ";")
        return bool((yield from reader.peek("{")))

    def _set_name(self, name: object) -> None:
        if not isinstance(name, str) or name not in self._tools:
            raise MismatchError
        self._name = name

    def _send(self, fragment: str) -> None:
        if not self._fragments:
            self._emit(ToolCallDelta(self._name, ""))
        self._fragments.append(fragment)
        self._emit(ToolCallDelta(None, fragment))

    def _json_call(self) -> Reading[None]:
        """Its keys may come in any order. In some formats the only key is the tool's name."""
        reader, literals, is_tagged = self._reader, self._literals, self._format.trigger is not None
        arguments, is_first = None, True
        yield from reader.expect("{")
        while (yield from literals.has_next("}", is_first=is_first)):
            key = yield from literals.key()
            if is_first and words_of(self._format.middle) == ('"', ":"):
                self._set_name(key)
                key = _ARGUMENT_KEYS[0]
            is_first = False
            if key in _ARGUMENT_KEYS and not self._fragments:
                if self._name and (yield from reader.take("{")):
                    yield from literals.members(self._send, "}")
                else:
                    arguments = yield from literals.whole_value()
            elif key in _NAME_KEYS and not self._name:
                self._set_name((yield from literals.whole_value()))
            elif is_tagged or key in ("type", "id"):
                yield from literals.whole_value()
            else:
                raise MismatchError
        if not self._fragments:
            # Without a tag, an object with only a name is more likely an answer.
            if not self._name or (arguments is None and not is_tagged):
                raise MismatchError
            self._send(_as_object(arguments)[:-1])

    def _call(self) -> Reading[None]:
        reader, call_format = self._reader, self._format
        # The markup after a name may begin with a sign that names have too, as Kimi's does.
        word = yield from reader.read(NAME_CHARACTERS)
        self._set_name(word if word in self._tools else word.rpartition(":")[0])
        reader.at -= len(word) - len(self._name)
        yield from reader.expect(call_format.middle, *call_format.other_middles)
        yield from self._arguments()

    def _arguments(self) -> Reading[None]:
        if isinstance(arguments := self._format.arguments, XmlArguments):
            yield from self._xml_arguments(arguments)
        else:
            opening, closing = tuple(arguments.brackets if arguments else "{}")
            yield from self._reader.expect(opening)
            yield from self._literals.members(self._send, closing)

    def _xml_arguments(self, xml: XmlArguments) -> Reading[None]:
        reader, comma = self._reader, ""
        ends = (*words_of(self._format.last)[:1], *words_of(self._format.between or "")[:1], END)
        if not (yield from reader.peek(xml.before, *ends)):
            raise MismatchError
        schema = self._tools[self._name].parameters
        # A value may hold its own closing tag, unless what comes after that looks like markup too.
        stops = [xml.after + after for after in (xml.separator + xml.before, *ends)]
        # Qwen3-Coder may leave out the last one.
        stops.append(xml.after.removesuffix(xml.after.lstrip()) + self._format.last + END)
        self._send("{")
        while not (yield from reader.peek(*ends)):
            yield from reader.expect(xml.separator + xml.before, xml.before)
            key = (yield from reader.read(_XML_KEY)).strip()
            middle = yield from reader.peek(xml.middle, xml.json_middle or xml.middle)
            if not (key and middle):
                raise MismatchError
            yield from reader.take(middle)
            yield from reader.take_exactly(middle.removeprefix(middle.rstrip()))
            self._send(f"{comma}{to_json(key)}: ")
            comma = ", "
            kind = argument_type_in(schema, key)
            if xml.json_middle and middle == xml.middle and not kind.types:
                kind = ArgumentType(frozenset(["string"]), any_string=True, choices=[])
            yield from self._xml_value(kind, stops)
            yield from reader.take(xml.after)

    def _xml_value(self, kind: ArgumentType, stops: list[str]) -> Reading[None]:
        """A string is passed on as it comes, once it cannot be anything else."""
        held: list[str] = []
        streams, is_open = kind.types - {"null"} == {"string"}, False

        def add(text: str) -> None:
            nonlocal streams, is_open
            held.append(text)
            if streams and not is_open and not text.isspace():
                start = "".join(held).strip()
                streams = kind.any_string or not start.startswith('"')
                if is_open := streams and len(start) > _LONGEST_KEYWORD:
                    self._send('"')
            if is_open:
                self._send(to_json("".join(held))[1:-1])
                held.clear()

        if (yield from self._reader.read_until(add, *stops)) is None:
            raise MismatchError
        self._send('"' if is_open else to_json(read_value("".join(held), kind)))


def _as_object(arguments: object) -> str:
    """Some models write the arguments as a string of JSON."""
    with suppress(ValueError, RecursionError):
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        if arguments is None or isinstance(arguments, dict):
            return to_json(arguments or {})
    raise MismatchError
