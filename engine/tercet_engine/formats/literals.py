"""Reads a value in JSON, in Python's syntax or in Gemma's, and writes it as JSON while it comes.

A key without quotes, as in `key=value`, cannot have a space, a colon or a bracket in it.
"""

import json
import math
import re

from tercet_engine.formats.reader import CUT, END, MismatchError, Reader, Reading, Sink

_MAX_DEPTH = 64
_SCALAR = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(rf"[^\s:=,{{}}()\[\]<>\"'{END}{CUT}]*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def to_json(value: object) -> str:
    """Half a surrogate pair stays escaped, so that the text can be encoded."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return text.encode(errors="backslashreplace").decode()


class LiteralReader:
    """`quote` is a format's own delimiter of strings, within which nothing is escaped."""

    def __init__(self, reader: Reader, quote: str = "") -> None:
        self._reader = reader
        self._raw_quote = quote
        self._quotes = (quote, '"', "'") if quote else ('"', "'")

    def value(self, sink: Sink, depth: int = 0) -> Reading[None]:
        reader = self._reader
        if depth > _MAX_DEPTH:
            raise MismatchError
        if quote := (yield from reader.peek(*self._quotes)):
            sink('"')
            yield from self._string(quote, lambda text: sink(to_json(text)[1:-1]))
            sink('"')
        elif (yield from reader.take("{")):
            yield from self.members(sink, "}", depth)
            sink("}")
        elif (yield from reader.take("[")):
            sink("[")
            comma = ""
            while (yield from self.has_next("]", is_first=not comma)):
                sink(comma)
                comma = ", "
                yield from self.value(sink, depth + 1)
            sink("]")
        else:
            sink(_scalar((yield from reader.read(_SCALAR))))

    def whole_value(self) -> Reading[object]:
        fragments: list[str] = []
        yield from self.value(fragments.append)
        return json.loads("".join(fragments))

    def members(self, sink: Sink, closing: str, depth: int = 0) -> Reading[None]:
        """An object, from after its opening bracket. The caller writes its closing brace."""
        sink("{")
        comma = ""
        while (yield from self.has_next(closing, is_first=not comma)):
            sink(f"{comma}{to_json((yield from self.key()))}: ")
            comma = ", "
            yield from self.value(sink, depth + 1)

    def has_next(self, closing: str, *, is_first: bool) -> Reading[bool]:
        """Move past the comma before an item, or else past the closing bracket."""
        if is_first or (yield from self._reader.take(",")):
            return not (yield from self._reader.take(closing))
        yield from self._reader.expect(closing)
        return False

    def key(self) -> Reading[str]:
        """With the sign after it."""
        fragments: list[str] = []
        if quote := (yield from self._reader.peek(*self._quotes)):
            yield from self._string(quote, fragments.append)
        elif key := (yield from self._reader.read(_BARE_KEY)):
            fragments.append(key)
        else:
            raise MismatchError
        yield from self._reader.expect(":", "=")
        return "".join(fragments)

    def _string(self, quote: str, sink: Sink) -> Reading[None]:
        reader = self._reader
        yield from reader.take(quote)
        stops = (quote,) if quote == self._raw_quote else (quote, "\\")
        while (stop := (yield from reader.read_until(sink, *stops))) != quote:
            if stop is None:
                raise MismatchError
            yield from reader.take(stop)
            sink((yield from self._escaped()))
        yield from reader.take(quote)

    def _escaped(self) -> Reading[str]:
        kind = yield from self._reader.read_exactly(1)
        if kind not in _HEX_DIGITS:
            return _ESCAPES.get(kind, f"\\{kind}")  # as in Python, for a regex such as \d
        try:
            character = chr(int((yield from self._reader.read_exactly(_HEX_DIGITS[kind])), 16))
            if "\ud800" <= character < "\udc00" and (yield from self._reader.take_exactly("\\u")):
                character += chr(int((yield from self._reader.read_exactly(4)), 16))
        except (ValueError, OverflowError):
            raise MismatchError from None
        return character.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def parse_literal(text: str) -> object:
    """For a whole text, which must hold one value and nothing else."""
    reader, fragments = Reader(), list[str]()
    reader.text = text.rstrip() + END
    next(LiteralReader(reader).value(fragments.append), None)  # it has no need to wait
    if not reader.at_end:
        raise MismatchError
    return json.loads("".join(fragments))


def _scalar(word: str) -> str:
    try:
        value = json.loads(_PYTHON_WORDS.get(word, word))
    except ValueError:
        raise MismatchError from None
    if isinstance(value, float) and not math.isfinite(value):
        raise MismatchError
    return to_json(value)
