"""A format of tool calls, as data. The parser, the grammar and the prompt all follow it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tercet_engine.formats.markup import INDEX, KEY, NAME, WORD, words_of


class XmlArguments(NamedTuple):
    """Each is written `before KEY middle VALUE after`. Strings are bare, and the rest is JSON."""

    before: str
    middle: str
    after: str
    separator: str = ""
    json_middle: str | None = None
    """In place of `middle` for a value that is not a string, if the format tells them apart."""

    def write(self, arguments: Mapping[str, Any]) -> str:
        def one(key: str, value: Any) -> str:
            as_json = (self.json_middle or self.middle) + _json(value)
            text = self.middle + value if isinstance(value, str) else as_json
            return self.before + key + text + self.after.replace(KEY, key)

        return self.separator.join(one(*argument) for argument in arguments.items())


class KeywordArguments(NamedTuple):
    """Keys are bare, as in Python's `(city="Oslo")` and Gemma's `{city:<|"|>Oslo<|"|>}`."""

    brackets: str = "()"
    assign: str = "="
    separator: str = ", "
    quote: str = ""
    """The format's own delimiter of strings. With one, nested objects have bare keys too."""

    def write(self, arguments: Mapping[str, Any]) -> str:
        pairs = (key + self.assign + self._value(value) for key, value in arguments.items())
        return self.separator.join(pairs).join(self.brackets)

    def _value(self, value: Any) -> str:
        if not self.quote:
            return str(value) if value is None or isinstance(value, bool) else _json(value)
        if isinstance(value, list):
            return f"[{self.separator.join(map(self._value, value))}]"
        if isinstance(value, dict):
            return self.write(value)
        return self.quote + value + self.quote if isinstance(value, str) else _json(value)


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """Calls are written `first NAME middle ARGUMENTS between NAME middle ARGUMENTS last`."""

    first: str
    middle: str
    between: str | None
    """None if a turn holds one call at most."""
    last: str
    arguments: XmlArguments | KeywordArguments | None = None
    """None means a JSON object."""
    sorts_arguments: bool = False
    optional_id: str = ""
    """What a model may write after the arguments."""
    other_firsts: tuple[str, ...] = ()
    other_middles: tuple[str, ...] = ()
    """What the model writes, where that differs from what its template does."""

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        write_arguments = self.arguments.write if self.arguments else _json
        written: list[str] = []
        for index, (name, arguments) in enumerate(calls):
            head = ((self.between or "") if index else self.first) + name + self.middle
            head = head.replace(INDEX, str(index)).replace(WORD, f"id{index}").replace(NAME, name)
            written += head, write_arguments(arguments)
        return "".join(written) + self.last

    @cached_property
    def name_is_in_json(self) -> bool:
        """Whether a whole call is a JSON object, as in `{"name": ..., "arguments": ...}`."""
        return self.arguments is None and re.search(r'\{\s*"([^{]*")?\Z', self.first) is not None

    @cached_property
    def opening(self) -> str:
        """The markup before the calls. It is blank if they begin the reply with none."""
        return self.first.rpartition("{")[0].rstrip("[ \n") if self.name_is_in_json else self.first

    @cached_property
    def closing(self) -> str:
        return self.last.partition("}")[2].lstrip("] \n") if self.name_is_in_json else self.last

    @cached_property
    def separator(self) -> str:
        """The markup between two calls. It is blank if each is opened and closed by itself."""
        between = self.between or ""
        if self.name_is_in_json:
            between = between.partition("}")[2].rpartition("{")[0]
        is_reopened = words_of(between) == words_of(self.closing) + words_of(self.opening)
        return "" if is_reopened else between

    @cached_property
    def trigger(self) -> str | None:
        """The start of `first` that marks a call amid text. If None, calls must begin the reply."""
        if not re.search(r"[\w<]", self.opening):
            return None
        return self.opening.strip() if (word := words_of(self.opening)[0]).isalnum() else word

    @cached_property
    def reopening(self) -> str | None:
        """What opens a call after text, in a format whose prompt has the first call's opening."""
        return self.separator if self.separator.strip() and not self.first.strip() else None

    @cached_property
    def markup(self) -> str:
        """All of it, as one text."""
        arguments = [part or "" for part in self.arguments or ()]
        own = self.first, self.middle, self.between or "", self.last
        return " ".join([*own, *arguments, *self.other_firsts, *self.other_middles])


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
