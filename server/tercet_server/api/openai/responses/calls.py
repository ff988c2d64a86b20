"""A tool call as an output item of the Responses API, while it is generated."""

import json
import re
from collections.abc import Callable, Iterator

from tercet_server.api.common.conversation import INPUT
from tercet_server.api.common.rendering import Json, new_call_id
from tercet_server.api.openai.responses.builtin_tools import BUILTIN_TOOLS
from tercet_server.api.openai.responses.tools import Defined

_START_OF_INPUT = f'{{"{INPUT}": "'
_WITHIN_STRING = re.compile(r'(?:[^"\\]|\\.)*')


class CallItem:
    """Its methods yield each event's type and fields."""

    def __init__(self, called: Defined, id_with_prefix: Callable[[str], str]) -> None:
        is_custom = called.tool.type == "custom"
        self.id = id_with_prefix("ctc" if is_custom else "fc")
        self._namespace, self._name = called.key
        self._call_id = new_call_id()
        self._type, self._field = (
            ("custom_tool_call", "input") if is_custom else ("function_call", "arguments")
        )
        self._decoder = _InputDecoder() if is_custom else None
        self._sent: list[str] = []

    def item(self, status: str) -> Json:
        item = {"type": self._type, "id": self.id, "call_id": self._call_id, "name": self._name}
        item |= {"namespace": self._namespace} if self._namespace else {}
        return item | {self._field: "".join(self._sent), "status": status}

    def add(self, fragment: str) -> Iterator[tuple[str, Json]]:
        return self._send(self._decoder.add(fragment) if self._decoder else fragment)

    def finish(self, arguments: str) -> Iterator[tuple[str, Json]]:
        if self._decoder and not self._sent:
            yield from self._send(_input_of(arguments))
        name = {} if self._decoder else {"name": self._name}
        yield f"{self._type}_{self._field}.done", {**name, self._field: "".join(self._sent)}

    def _send(self, text: str) -> Iterator[tuple[str, Json]]:
        if text:
            self._sent.append(text)
            yield f"{self._type}_{self._field}.delta", {"delta": text}


def builtin_call(kind: str, arguments: str, item_id: str) -> Json:
    """The item for a whole call of one of `BUILTIN_TOOLS`, but for its status."""
    builtin = BUILTIN_TOOLS[kind]
    item = {"type": f"{kind}_call", "id": item_id, "call_id": new_call_id()}
    own = {"execution": "client"} if kind == "tool_search" else {}
    return {**item, **own, builtin.field: builtin.to_field(json.loads(arguments))}


class _InputDecoder:
    """Takes a custom tool's input out of the JSON of its arguments, while that comes."""

    def __init__(self) -> None:
        self._unread, self._has_begun = "", False

    def add(self, fragment: str) -> str:
        self._unread += fragment
        if not self._has_begun and self._unread.startswith(_START_OF_INPUT):
            self._unread, self._has_begun = self._unread.removeprefix(_START_OF_INPUT), True
        if not (self._has_begun and (found := _WITHIN_STRING.match(self._unread))):
            return ""
        self._unread = self._unread[found.end() :]
        return str(json.loads(f'"{found[0]}"'))


def _input_of(arguments: str) -> str:
    """With no grammar to hold it, a model may give the argument another name."""
    values = json.loads(arguments)
    value = values.get(INPUT, next(iter(values.values()), "") if len(values) < 2 else values)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
