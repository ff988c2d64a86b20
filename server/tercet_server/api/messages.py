"""A chat request, over HTTP or WebSocket: from what clients send to what a template takes."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tercet_engine import Chat
from tercet_server.api.schema import MAX_LOGPROBS, GenerationRequest, Lenient, Object
from tercet_server.errors import invalid, unsupported
from tercet_server.generation import Job

MAX_MESSAGES = 10_000


def _as_parts(content: Any) -> Any:
    parts = content if isinstance(content, list) else [content]
    if not isinstance(content, str | list | dict):
        raise ValueError("Input should be a string or a list of parts")
    return [{"text": part} if isinstance(part, str) else part for part in parts]


def _tidy_word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


class Part(Lenient):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None

    def as_text(self, param: str) -> str:
        if self.type not in ("text", "input_text", "output_text", "refusal"):
            raise unsupported(f"content of type {self.type!r:.40}", param)
        if (text := self.refusal if self.text is None else self.text) is None:
            raise invalid(f"{param}.text: Field required", f"{param}.text")
        return text


class Message(Lenient):
    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool", "function"],
        BeforeValidator(_tidy_word),
    ]
    content: Annotated[list[Part], Field(fail_fast=True), BeforeValidator(_as_parts)] = []
    name: str | None = None
    tool_calls: Any = None
    function_call: Any = None

    def for_template(self, param: str) -> dict[str, str]:
        if self.role in ("tool", "function") or self.tool_calls or self.function_call:
            raise unsupported("tool calling", param)
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise invalid(f"{param}.content: Field required", f"{param}.content")
        texts = [part.as_text(f"{param}.content[{i}]") for i, part in enumerate(self.content)]
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": _join(texts), **({"name": self.name} if self.name else {})}


def _join(texts: list[str]) -> str:
    """Parts go on lines of their own, unless they bring their own spacing."""
    joined: list[str] = []
    for text in filter(None, texts):
        if joined and not (joined[-1][-1].isspace() or text[0].isspace()):
            joined.append("\n")
        joined.append(text)
    return "".join(joined)


class ChatRequest(GenerationRequest):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    chat_template_kwargs: Annotated[dict[str, Any], Object] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def job(self) -> Job:
        messages = [m.for_template(f"messages[{i}]") for i, m in enumerate(self.messages)]
        switches = self.model_dump(
            include={"add_generation_prompt", "continue_final_message"}, exclude_none=True
        )
        chat = Chat(messages, switches | self.chat_template_kwargs)
        return self._job([chat], self.top_logprobs if self.logprobs or self.top_logprobs else None)
