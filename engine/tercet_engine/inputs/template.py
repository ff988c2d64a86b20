"""Runs a model's chat template: Jinja, which transformers keeps in a sandbox."""

import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import jinja2

from tercet_engine.checkpoints import transformers_internals
from tercet_engine.formats.chat import IMAGE, Message
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.types.errors import InvalidRequestError, LoadError, one_line

# These are arguments of transformers' function. The first would run a client's own template.
_RESERVED = ("chat_template", "conversations", "messages", "return_assistant_tokens_mask")
_LFS_POINTER = "version https://git-lfs"
_READS_MESSAGES = re.compile(r"\bmessages\b.*\bcontent\b", re.DOTALL)
_SAMPLE = "1729"  # no filter changes digits
# A reranker's template may know only the last two.
_SAMPLE_ROLES = ("user",), ("system", "user"), ("query", "document")


class ChatTemplate:
    """`override` replaces the checkpoint's templates.

    `image_markers` are what a vision model's template may write for an image. They become `IMAGE`,
    so that a marker which someone types stays text.
    """

    def __init__(
        self, tokenizer: Tokenizer, override: str | None = None, image_markers: Sequence[str] = ()
    ) -> None:
        self.source, self.tool_source = self._template, self._tool_template = [
            tokenizer.chat_template(with_tools=with_tools) if override is None else override
            for with_tools in (False, True)
        ]
        self._exists = bool(self.source) or override is not None
        self.takes_images = bool(image_markers)
        self._special_tokens = tokenizer.special_tokens
        self._render_jinja = transformers_internals.find("render_jinja_template")
        markers = "|".join(map(re.escape, image_markers))
        self._takes_parts = bool(markers and re.search(markers, self.source))
        if self._takes_parts:
            self._template = self._tool_template = re.sub(markers, IMAGE, self.source)
        # Some vision models' templates read only contents that are lists of parts.
        self._needs_parts = self._needs_tools = False
        self._needs_parts = not self._renders(str) and self._renders(_as_parts)
        # Some templates that were written for tool use fail unless they are given tools.
        if not self._needs_parts and not self._renders(str):
            self._needs_tools = True
            self._needs_tools = self._renders(str)

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        if not self.source:
            raise InvalidRequestError(
                "this model has no chat template: send a text completion, "
                "or give the server one with --chat-template",
                "messages",
            )
        if reserved := [name for name in _RESERVED if name in variables]:
            problem = f"chat_template_kwargs may not set {reserved[0]}"
            raise InvalidRequestError(problem, "chat_template_kwargs")
        source = self._tool_template if variables.get("tools") else self._template
        try:
            if self.takes_images or self._needs_parts:
                messages = [*map(self._with_images, messages)]
            return self._run(source, messages, variables)
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequestError(
                f"the model's chat template refused the messages: {one_line(error)}", "messages"
            ) from error

    def check(self) -> None:
        """So that a broken template fails the load, and not every chat. Having none is no fault."""
        if self._exists:
            for source in {self._template, self._tool_template}:
                self._check(source)

    def _check(self, source: str) -> None:
        problem = "does not write the messages"
        for roles, content in product(_SAMPLE_ROLES, (_SAMPLE, _as_parts(_SAMPLE))):
            messages = [{"role": role, "content": content} for role in roles]
            try:
                if _SAMPLE in self._run(source, messages, {}):
                    return
            except jinja2.TemplateSyntaxError as error:
                problem = f"has an error on line {error.lineno}: {error.message}"
                break
            except Exception:
                # It may need tools or a variable. Until it gets them, each chat is told so.
                if (roles, content) == (("user",), _SAMPLE) and _READS_MESSAGES.search(source):
                    return
        if source.lstrip().startswith(_LFS_POINTER):
            problem = "is a Git LFS pointer, which `git lfs pull` replaces with the file"
        raise LoadError(f"the chat template {problem}; --chat-template can give another")

    def _run(self, source: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        defaults: dict[str, Any] = {**self._special_tokens}
        defaults["add_generation_prompt"] = not variables.get("continue_final_message")
        if self._needs_tools:  # the last two are FireFunction's
            functions = json.dumps(variables.get("tools", []), ensure_ascii=False)
            defaults |= {"tools": [], "functions": functions, "datetime": time.strftime("%b %d %Y")}
        arguments = {**defaults, **variables}
        return str(self._render_jinja([[*messages]], chat_template=source, **arguments)[0][0])

    def _with_images(self, message: Message) -> Message:
        content = message.get("content") or ""
        if not isinstance(content, str):
            return message
        # Not always parts, as Gemma 4's template would print a system message's list as it is.
        if self._needs_parts or (self._takes_parts and IMAGE in content):
            return {**message, "content": _as_parts(content)}
        return {**message, "content": content.replace(IMAGE, f"{IMAGE}\n")}

    def _renders(self, as_content: Callable[[str], Any]) -> bool:
        """Whether the text of each message reaches the prompt, when it is given in this form."""
        texts = {"Marker1": "user", "Marker2": "assistant", "Marker3": "user"}
        messages = [{"role": role, "content": as_content(text)} for text, role in texts.items()]
        with suppress(InvalidRequestError):
            return bool(re.search(".*".join(texts), self.render(messages, {}), re.DOTALL))
        return False


def _as_parts(content: str) -> list[dict[str, str]]:
    return [
        {"type": "image"} if text == IMAGE else {"type": "text", "text": text}
        for text in [*filter(None, re.split(f"({IMAGE})", content))] or [""]
    ]
