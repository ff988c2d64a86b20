"""Ollama's requests to generate. Their `options` count as fields of their own, as in every API."""

import json
import math
import re
import secrets
from abc import abstractmethod
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, PrivateAttr, model_validator

from tercet_engine import MAX_LOGPROBS, Chat, Engine, Infill, Prompt
from tercet_server.api.common.content import ContentPart, without_images
from tercet_server.api.common.conversation import MAX_MESSAGES, ONE_REPLY, ConversationRequest
from tercet_server.api.common.fields import AlsoAccepts, Many, OneOrMany, validated
from tercet_server.api.common.generation import ModelRequest
from tercet_server.api.common.messages import Message, for_template
from tercet_server.api.common.rendering import Json, encode
from tercet_server.http.errors import ApiError, invalid, unsupported
from tercet_server.requests.scope import CommonFields, GenerationInput, RequestScope

_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}
_DURATION = re.compile(r"(\d+\.?\d*|\.\d+)(h|ms|m|s|us|µs|ns)")
_PENALTY_WINDOW = 64  # Ollama's default `repeat_last_n`
_MAX_CONTEXT_BYTES = 2**20  # so that a request which sends it back stays within the limits


def _as_seconds(value: Any) -> Any:
    """From a duration in Go's syntax, such as `1h30m`."""
    if not isinstance(value, str) or not (parts := _DURATION.findall(text := value.strip()[:64])):
        return None if value == "" else value
    if _DURATION.sub("", text) not in ("", "+", "-"):
        raise ValueError("Input should be a number of seconds, or a duration such as 5m")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    return -seconds if text.startswith("-") else seconds


class OllamaRequest(ModelRequest):
    keep_alive: Annotated[
        Annotated[float, Field(allow_inf_nan=False)] | None, AlsoAccepts(_as_seconds)
    ] = None

    @property
    def common(self) -> CommonFields:
        seconds = self.keep_alive
        return super().common._replace(keep_alive=math.inf if seconds and seconds < 0 else seconds)


class OllamaMessage(Message):
    images: Annotated[Many[str], OneOrMany] = []

    @model_validator(mode="after")
    def _put_images_first(self) -> "OllamaMessage":
        """Clients leave an empty `content` out, and this sets it."""
        urls = (
            each if each.startswith("data:") else f"data:;base64,{each}" for each in self.images
        )
        parts = [ContentPart(type="image_url", image_url=url) for url in urls]  # type: ignore[arg-type]
        self.content, self.images = [*parts, *self.content], []
        return self


class _GeneratingRequest(ConversationRequest, OllamaRequest):
    refused = {name: row for name, row in ONE_REPLY.items() if name != "logprobs"}

    stream: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    @model_validator(mode="after")
    def _follow_ollamas_conventions(self) -> "_GeneratingRequest":
        self.seed = secrets.randbits(53) if self.seed == -1 else self.seed
        self.max_tokens = -1 if self.max_tokens == -2 else self.max_tokens or None
        self.repetition_penalty = self.repetition_penalty or None
        for tool in self.tools:
            tool.type = tool.type or "function"
        return self

    def _with_penalty_window(self, parsed: GenerationInput, engine: Engine) -> GenerationInput:
        """Ollama's own, unless the request or the model has one."""
        penalties = self.repetition_penalty, self.presence_penalty, self.frequency_penalty
        has_window = self.repeat_last_n is not None or "repeat_last_n" in engine.info.samplers
        if has_window or all(each is None for each in penalties):
            return parsed
        return replace(parsed, sampling=replace(parsed.sampling, repeat_last_n=_PENALTY_WINDOW))

    def to_input(self) -> GenerationInput:
        parsed = self._parsed()

        async def revise(_: RequestScope, engine: Engine) -> GenerationInput:
            return self._with_penalty_window(self._for_model(parsed, engine), engine)

        return replace(parsed, revise=revise)

    @abstractmethod
    def _parsed(self) -> GenerationInput: ...

    def _for_model(self, parsed: GenerationInput, engine: Engine) -> GenerationInput:
        return parsed

    @property
    def _logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None


class OllamaChatRequest(_GeneratingRequest):
    messages: list[OllamaMessage] = Field([], max_length=MAX_MESSAGES, fail_fast=True)

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def _parsed(self) -> GenerationInput:
        messages, newest = for_template(self.messages)
        variables = {}
        if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            if messages[-1]["content"]:  # it is the start of the reply
                variables["continue_final_message"] = True
            else:
                messages.pop()
        return self._chat_input(messages, newest, variables, logprobs=self._logprobs)


class OllamaGenerateRequest(_GeneratingRequest):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: Annotated[Many[str], OneOrMany] = []
    context: Many[int] = []
    """From the last response. It is not tokens, but the conversation's JSON, a number a byte."""
    _is_chat: bool = PrivateAttr(default=False)

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def _parsed(self) -> GenerationInput:
        if self.raw or self.suffix:
            return self._completion()
        messages, newest = for_template(self._messages())
        parsed = self._chat_input(messages, newest, {}, logprobs=self._logprobs)
        return replace(parsed, params={**parsed.params, "messages": "prompt"})

    def _for_model(self, parsed: GenerationInput, engine: Engine) -> GenerationInput:
        """A base model continues the prompt."""
        if not isinstance(chat := parsed.prompts[0], Chat):
            return parsed
        has_template = engine.tokenizer_info()["chat_template"]
        self._is_chat = bool(has_template or len(chat.messages) > 1 or self.images)
        return parsed if self._is_chat else self._completion()

    def context_after(self, reply: str) -> Json:
        """The response's field, with which a client can go on with the conversation."""
        if not self._is_chat:
            return {}
        messages = without_images(for_template(self._messages())[0])[0]
        data = encode([*messages, {"role": "assistant", "content": reply}])
        return {"context": [*data]} if len(data) <= _MAX_CONTEXT_BYTES else {}

    def _messages(self) -> list[OllamaMessage]:
        earlier = self._earlier()
        if self.system:
            system = OllamaMessage.model_validate({"role": "system", "content": self.system})
            earlier = [system, *(each for each in earlier if each.role != "system")]
        asked = {"role": "user", "content": self.prompt, "images": self.images}
        return [*earlier, OllamaMessage.model_validate(asked)]

    def _earlier(self) -> list[OllamaMessage]:
        if not self.context:
            return []
        with suppress(ValueError, RecursionError, ApiError):
            return validated(
                OllamaChatRequest, {"messages": json.loads(bytes(self.context))}
            ).messages
        raise invalid("context is not from this server; leave it out, or use /api/chat", "context")

    def _completion(self) -> GenerationInput:
        # Editors send their system prompt with a suffix too, and Ollama's templates leave it out.
        used = {"system": self.raw and self.system, "images": self.images, "context": self.context}
        if param := next(filter(used.get, used), "tools" if self.tools else None):
            raise unsupported(f"{param} in a prompt that skips the chat template", param)
        prompt: Prompt = Infill(self.prompt, self.suffix) if self.suffix else self.prompt
        budget = 0 if self.enable_thinking is False else None
        return self._to_input([prompt], logprobs=self._logprobs, max_thinking_tokens=budget)
