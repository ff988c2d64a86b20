"""`POST /v1/chat/completions`: its request and its response."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import Field

from tercet_engine import (
    MAX_LOGPROBS,
    Delta,
    Piece,
    Reasoning,
    Text,
    ToolCall,
    ToolCallDelta,
)
from tercet_server.api.common.conversation import (
    MAX_MESSAGES,
    ConversationRequest,
)
from tercet_server.api.common.logprobs import logprobs_json, text_as_name
from tercet_server.api.common.messages import Message, for_template
from tercet_server.api.common.rendering import Json, new_call_id
from tercet_server.api.openai.choices import ChoicesRenderer, ChoicesRequest, id_as_name
from tercet_server.http.errors import invalid, unsupported
from tercet_server.requests.scope import GenerationInput
from tercet_server.requests.stats import RequestStats


class ChatRequest(ConversationRequest, ChoicesRequest):
    refused = {"verbosity": ("setting the verbosity", ("medium",))}

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    web_search_options: Any = None

    def to_input(self) -> GenerationInput:
        if self.web_search_options is not None:  # even an empty object turns it on
            raise unsupported("web search", "web_search_options")
        messages, newest = for_template(self.messages)
        logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        variables = {}
        if self._has_prefix(messages[-1]):
            if messages[-1]["content"]:
                variables["continue_final_message"] = True
            else:
                messages.pop()
        if self.echo and self.messages[-1].role != "assistant":
            raise invalid("echo repeats a last assistant message, and there is none", "echo")
        return self._chat_input(messages, newest, variables, logprobs=logprobs)

    @property
    def echoed(self) -> str:
        """What each reply's content begins with. A resumed reply's client has had it."""
        is_due = self.echo and not self.resume_token_ids
        return "".join(part.text or "" for part in self.messages[-1].content) if is_due else ""

    def _has_prefix(self, last: Json) -> bool:
        """Whether the last message is the start of the reply. An earlier one's flag is stale."""
        if not (self.messages[-1].prefix or self.messages[-1].partial):
            return False
        flag = "prefix" if self.messages[-1].prefix else "partial"
        param = f"messages[{len(self.messages) - 1}].{flag}"
        only_reasons = "reasoning_content" in last and not last["content"]
        if last["role"] != "assistant" or "tool_calls" in last or only_reasons:
            raise invalid(f"{param}: only an assistant's content can be continued", param)
        if self.continue_final_message is False or self.add_generation_prompt:
            others = "continue_final_message or add_generation_prompt"
            raise invalid(f"{param} contradicts {others}", param)
        return True


class ChatRenderer(ChoicesRenderer):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, stats: RequestStats) -> None:
        super().__init__(request, stats)
        self._echoed = request.echoed
        self._has_logprobs = request.logprobs or bool(request.top_logprobs)
        self._name = id_as_name if request.return_tokens_as_token_ids else text_as_name
        self._calls: Counter[int] = Counter()  # of each reply so far
        self._whole_calls: Counter[int] = Counter()

    def choice(self, reply: Piece) -> Json:
        content = self._echoed + reply.text
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if reasoning := reply.reasoning:
            message |= _reasoning(reasoning)
        if calls := reply.tool_calls:
            message |= {"content": content or None, "tool_calls": [_call(c) for c in calls]}
        return {
            "index": reply.index,
            "message": message,
            "logprobs": self._logprobs(reply.parts) if self._has_logprobs else None,
            **self._ids(reply),
            "finish_reason": reply.finish_reason,
            "stop_reason": reply.stop_reason,
            **_held_back(reply),
        }

    def chunks(self, piece: Piece) -> Iterator[Json]:
        choice = {"index": piece.index, "delta": {}, "logprobs": None, "finish_reason": None}
        if is_first := piece.index not in self._begun:
            self._begun.add(piece.index)
            yield {**choice, "delta": {"role": "assistant", "content": ""}}
        if resumed := self._take_resumed():
            self._deltas(resumed)  # for the numbers of its calls
        deltas = self._deltas(piece)
        if is_first and self._echoed:
            deltas.insert(0, {"content": self._echoed})
        # As one, so that a client never has a token without all its text, or the reverse.
        if len(deltas) > 1 and (self._token_ids or self._has_logprobs):
            deltas = [_as_one(deltas)]
        if deltas or (self._token_ids and piece.token_ids):
            first, *rest = deltas or [{"content": ""}]
            logprobs = self._logprobs(piece.deltas) if self._has_logprobs else None
            yield {**choice, "delta": first, "logprobs": logprobs, **self._ids(piece)}
            yield from ({**choice, "delta": delta} for delta in rest)
        # In a chunk of its own, as some clients stop reading when they see it.
        if piece.finish_reason:
            yield {**choice, **self.ending_of(piece)}

    def ending_of(self, last: Piece) -> Json:
        """A chunk has no status, so only `length` can tell a client that a call broke off."""
        broke_off = self._calls[last.index] > self._whole_calls[last.index]
        reason = "length" if broke_off else last.finish_reason
        return {"finish_reason": reason, "stop_reason": last.stop_reason, **_held_back(last)}

    def _deltas(self, piece: Piece) -> list[Json]:
        deltas: list[Json] = []
        function: Json | None = None  # of a call that begins in this piece
        for delta in piece.deltas:
            match delta:
                case Text(text):
                    deltas.append({"content": text})
                case Reasoning(text):
                    deltas.append(_reasoning(text))
                case ToolCall():
                    self._whole_calls[piece.index] += 1
                case ToolCallDelta(None, arguments) if function:  # so a short call is one chunk
                    function["arguments"] += arguments
                case ToolCallDelta(name, arguments):
                    call: Json = {"function": {"arguments": arguments}}
                    if name:
                        self._calls[piece.index] += 1
                        function = (call := _call(ToolCall(name, arguments)))["function"]
                    deltas.append({"tool_calls": [{"index": self._calls[piece.index] - 1, **call}]})
        return deltas

    def _once(self) -> Json:
        return super()._once() | self._prompt_token_ids(0)

    def _logprobs(self, parts: Sequence[Delta]) -> Json:
        tokens = [token for part in parts if isinstance(part, Text) for token in part.logprobs]
        return {"content": logprobs_json(tokens, self._name), "refusal": None}

    def _ids(self, piece: Piece) -> Json:
        """`token_logprobs` is for trainers, who need every token's, and not only the content's."""
        if not self._token_ids:
            return {}
        every = {"token_logprobs": [token.logprob for token in piece.logprobs]}
        return {"token_ids": piece.token_ids, **(every if self._has_logprobs else {})}


def _held_back(last: Piece) -> Json:
    if not (held := last.held_back):
        return {}
    reasoning = _reasoning(held.reasoning) if held.reasoning else {}
    calls = {"tool_calls": [*map(_call, held.tool_calls)]} if held.tool_calls else {}
    return {"held_back": {"content": held.text, **reasoning, **calls}}


def _as_one(deltas: Sequence[Json]) -> Json:
    whole: Json = {}
    for name, value in (field for delta in deltas for field in delta.items()):
        whole[name] = whole[name] + value if name in whole else value
    return whole


def _reasoning(text: str) -> Json:
    return {"reasoning_content": text, "reasoning": text}  # clients know one name or the other


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": new_call_id(), "type": "function", "function": function}
