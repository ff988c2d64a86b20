"""A reply in the Responses API. A response that is not streamed is built by the same events."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count

import trio

from tercet_engine import Delta, Piece, Reasoning, Text, ToolCall, ToolCallDelta, Usage
from tercet_server.api.common.conversation import INPUT
from tercet_server.api.common.logprobs import logprobs_json
from tercet_server.api.common.rendering import (
    Json,
    ResponseRenderer,
    encode,
    new_call_id,
    unenforced,
)
from tercet_server.api.common.transcript import signature_of
from tercet_server.api.openai.responses.builtin_tools import BUILTIN_TOOLS
from tercet_server.api.openai.responses.request import ResponsesRequest, item_id
from tercet_server.api.openai.responses.tools import Defined
from tercet_server.http.errors import ApiError
from tercet_server.requests.stats import RequestStats

_START_OF_INPUT = f'{{"{INPUT}": "'
_WITHIN_STRING = re.compile(r'(?:[^"\\]|\\.)*')


class ResponsesRenderer(ResponseRenderer):
    """`keep` stores the finished response, before the client is told that it is finished."""

    def __init__(
        self, request: ResponsesRequest, stats: RequestStats, keep: Callable[[Json], None]
    ) -> None:
        self.id = f"resp_{stats.id}"
        self._settings = request.settings()
        self._tools = request.flat_tools.by_name
        self._stats = stats
        self._keep = keep
        self._numbers = count()
        self._begun = False
        self._last: Piece | None = None
        self._output: list[Json] = []
        # The item that is being written:
        self._call: _CallItem | None = None
        self._open: type[Text | Reasoning] | None = None
        self._texts: list[str] = []
        self._logprobs: list[Json] = []

    async def whole(self, replies: Sequence[Piece]) -> bytes:
        [reply] = replies
        deltas: list[Delta] = []  # from its parts, in which a call that was cut off is text
        for part in reply.parts:
            if isinstance(part, ToolCall):
                deltas += ToolCallDelta(part.name, ""), ToolCallDelta(None, part.arguments)
            deltas.append(part)
        events = [*self.events(replace(reply, deltas=deltas)), *self.ending()]
        return await trio.to_thread.run_sync(encode, events[-1]["response"])

    def opening(self) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            for kind in "created", "in_progress":
                yield self._event(kind, response=self._response("in_progress"))

    def events(self, piece: Piece) -> Iterator[Json]:
        yield from self.opening()
        self._last = piece
        for delta in piece.deltas:
            yield from self._add(delta)

    def keep_alive(self) -> Iterator[Json]:
        if self._begun:
            yield self._event("in_progress", response=self._response("in_progress"))
        yield from self.opening()

    def ending(self) -> Iterator[Json]:
        yield from self.opening()
        last = self._last
        if self._stats.outcome == "cancelled":
            status = "cancelled"
        else:
            status = "incomplete" if last and last.finish_reason == "length" else "completed"
        if last and status == "completed" and not (self._output or self._open or self._call):
            yield from self._add_text(Text(""))
        kind = "completed" if status == "completed" else "incomplete"
        yield from self._close(kind)
        response = self._response(status)
        self._keep(response)
        yield self._event(kind, response=response)

    def failure(self, error: ApiError, body: Json) -> Iterator[Json]:
        yield from self.opening()
        # Some clients look for the fields of the error here, and some in an object of their own.
        yield {**body["error"], **self._event("failed"), "type": "error", **body}
        failure = {"code": "server_error" if error.status >= 500 else "invalid_prompt"}
        response = self._response("failed") | {"error": failure | {"message": str(error)}}
        yield self._event("failed", response=response)

    def _add(self, delta: Delta) -> Iterator[Json]:
        match delta:
            case ToolCallDelta(str(name)):
                yield from self._close()
                # A built-in tool's item waits until it is whole: it cannot show a part of a call.
                if self._tools[name].tool.type not in BUILTIN_TOOLS:
                    self._call = _CallItem(self._tools[name], self._id)
                    yield self._item_event("added", self._call.item("in_progress"))
            case ToolCallDelta(None, arguments) if self._call:
                yield from self._call_events(self._call, self._call.add(arguments))
            case ToolCall(_, arguments) if self._call:
                yield from self._call_events(self._call, self._call.finish(arguments))
                yield from self._close_call("completed")
            case ToolCall(name, arguments):
                item = _builtin_call(self._tools[name].tool.type, arguments, self._id("tc"))
                yield self._item_event("added", item | {"status": "in_progress"})
                yield self._item_event("done", item := item | {"status": "completed"})
                self._output.append(item)
            case Text() | Reasoning():
                yield from self._add_text(delta)

    def _add_text(self, part: Text | Reasoning) -> Iterator[Json]:
        if type(part) is not self._open:
            yield from self._close()
            self._open = type(part)
            yield self._item_event("added", self._text_item("in_progress", []))
            yield self._part_event("content_part.added", part=self._content())
        self._texts.append(part.text)
        if isinstance(part, Text):
            self._logprobs += (logprobs := logprobs_json(part.logprobs))
            yield self._part_event("output_text.delta", delta=part.text, logprobs=logprobs)
        else:
            yield self._part_event("reasoning_text.delta", delta=part.text)

    def _close(self, status: str = "completed") -> Iterator[Json]:
        """End the open item. `status` is for text: a call that is still open has broken off."""
        yield from self._close_call("incomplete")
        if self._open is None:
            return
        content = self._content()
        fields = {name: content[name] for name in ("text", "logprobs") if name in content}
        yield self._part_event(f"{content['type']}.done", **fields)
        yield self._part_event("content_part.done", part=content)
        yield self._item_event("done", item := self._text_item(status, [content]))
        self._output.append(item)
        self._open, self._texts, self._logprobs = None, [], []

    def _call_events(self, call: "_CallItem", events: Iterator[tuple[str, Json]]) -> Iterator[Json]:
        for kind, fields in events:
            yield self._event(kind, item_id=call.id, output_index=len(self._output), **fields)

    def _close_call(self, status: str) -> Iterator[Json]:
        if self._call:
            yield self._item_event("done", item := self._call.item(status))
            self._output.append(item)
            self._call = None

    def _content(self) -> Json:
        text = "".join(self._texts)
        if self._open is Reasoning:
            return {"type": "reasoning_text", "text": text}
        logprobs = list(self._logprobs)
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _text_item(self, status: str, content: list[Json]) -> Json:
        item = {"id": self._open_id, "status": status, "content": content}
        if self._open is Reasoning:
            signature = signature_of(content[0]["text"]) if content else None
            return {"type": "reasoning", **item, "summary": [], "encrypted_content": signature}
        return {"type": "message", **item, "role": "assistant"}

    @property
    def _open_id(self) -> str:
        return self._id("rs" if self._open is Reasoning else "msg")

    def _id(self, prefix: str) -> str:
        return item_id(prefix, self.id, len(self._output))

    def _item_event(self, verb: str, item: Json) -> Json:
        return self._event(f"output_item.{verb}", output_index=len(self._output), item=item)

    def _part_event(self, kind: str, **fields: object) -> Json:
        place = {"item_id": self._open_id, "output_index": len(self._output), "content_index": 0}
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Json:
        cut_short = {"reason": "max_output_tokens"}
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._stats.created,
            "model": self._stats.model,
            "status": status,
            "error": None,
            "incomplete_details": cut_short if status == "incomplete" else None,
            "output": list(self._output),
            "usage": None if status == "in_progress" else _usage(self._stats.usage),
            **self._settings,
            **unenforced(self._stats),
        }


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


class _CallItem:
    """A tool call while it is generated. Its methods yield each event's type and fields."""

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


def _builtin_call(kind: str, arguments: str, item_id: str) -> Json:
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
