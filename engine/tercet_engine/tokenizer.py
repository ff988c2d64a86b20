"""A model's tokenizer and chat template. Safe to use from several threads."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from tercet_engine.chat import IMAGE, Chat, Message, render
from tercet_engine.errors import InvalidRequestError, LoadError, one_line
from tercet_engine.models.checkpoint import read_json
from tercet_engine.text import Detokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer:
    def __init__(
        self, source: Path | tokenizers.Tokenizer, chat_template: str | None = None
    ) -> None:
        """`source` is a checkpoint's folder, or a tokenizer that is already made."""
        import transformers  # this takes seconds, so it waits for the loading thread

        try:
            loaded: Any = (
                _from_folder(source)
                if isinstance(source, Path)
                else transformers.PreTrainedTokenizerFast(tokenizer_object=source)
            )
            self._backend: tokenizers.Tokenizer = loaded.backend_tokenizer
        except Exception as error:
            raise LoadError(f"cannot load the tokenizer in {source}: {one_line(error)}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self.eos_token_id: int | None = loaded.eos_token_id
        self.longest_token = max(map(len, self._backend.get_vocab()))
        """In characters, at most. It bounds a text's tokens from below without tokenizing it."""
        self.size = self._backend.get_vocab_size()
        self.max_length: int = loaded.model_max_length
        self._template = chat_template or (loaded.chat_template and loaded.get_chat_template())
        self._given_template = self._template
        # Some checkpoints have a second template, for chats with tools.
        self._tool_template = chat_template or (
            self._template and loaded.get_chat_template(None, [])
        )
        # It describes what the checkpoint's own chat template writes.
        self.response_template: Mapping[str, Any] | None = (
            None if chat_template else getattr(loaded, "response_template", None)
        )
        self._special_tokens: dict[str, Any] = loaded.special_tokens_map
        self._added = self._backend.get_added_tokens_decoder()
        self.added_tokens = {str(added.content): token for token, added in self._added.items()}
        self._markers: dict[str, dict[int, str]] = {"": {}}  # by the markup that spells them
        self._sees = self._takes_parts = False
        self._spellings: dict[int, bytes] = {}
        self._anchor = self.encode("a", add_special_tokens=False)
        self._byte_of = _byte_alphabet() if "ByteLevel" in repr(self._backend.decoder) else None
        if chat_template is not None:
            self._check_template()

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # The batch form is the one that gives up the GIL.
        return self.encode_all([text], add_special_tokens=add_special_tokens)[0]

    def encode_all(
        self, texts: Sequence[str], *, add_special_tokens: bool = True
    ) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(
            [_SURROGATE.sub("\ufffd", text) for text in texts],
            add_special_tokens=add_special_tokens,
        )
        return [list(encoding.ids) for encoding in encodings]

    def encode_within(self, text: str) -> list[int]:
        """As in the middle of a text: some tokenizers put a space before the first word."""
        if text in self.added_tokens:
            return [self.added_tokens[text]]
        line, both = self.encode_all(["a\n", f"a\n{text}"], add_special_tokens=False)
        return both[len(line) :]

    def decode(self, token_ids: Sequence[int]) -> str:
        """With the special tokens."""
        return str(self._backend.decode_batch([list(token_ids)], skip_special_tokens=False)[0])

    def expect_images(self, markers: Sequence[str]) -> None:
        """Have the template write `IMAGE` for an image, which no marker that is typed can be."""
        self._sees = True
        pattern = "|".join(map(re.escape, markers))
        self._takes_parts = bool(re.search(pattern, self._template or ""))
        if self._takes_parts:
            self._template = self._tool_template = re.sub(pattern, IMAGE, self._template)

    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before a text, and after it."""
        framed = self.encode("a", add_special_tokens=True)
        start = framed.index(self._anchor[0])
        return framed[:start], framed[start + len(self._anchor) :]

    def knows(self, tag: str) -> bool:
        """Whether it is a token, or something that the chat template writes or looks for."""
        return tag in self.added_tokens or tag in (self._template or "")

    def describe(self) -> dict[str, Any]:
        """The names of the special tokens, such as `eos_token`, and the chat template."""
        return {**self._special_tokens, "chat_template": self._given_template or None}

    def as_json(self) -> str:
        return str(self._backend.to_str())

    def render(self, chat: Chat) -> str:
        """The text of a conversation, with all the special tokens that it needs."""
        return render(chat, self._apply_template)

    def detokenizer(self, *, continues: bool, markup: str = "") -> Detokenizer:
        """For a reply that `continues` its prompt's text, or else starts a text of its own.

        It keeps the special tokens that are spelled in `markup`.
        """
        if markup not in self._markers:
            self._markers[markup] = {
                token: added.content
                for token, added in self._added.items()
                if added.special and added.content in markup
            }
        return Detokenizer(self._backend, self._anchor if continues else (), self._markers[markup])

    def token_bytes(self, token_id: int) -> bytes:
        if token_id not in self._spellings:
            self._spellings[token_id] = self._spell(token_id)
        return self._spellings[token_id]

    def end_of_turn(self) -> int | None:
        """The control token that the template writes after an assistant's words, if any.

        A fine-tune learns to stop with it even when its configs name another token.
        """
        turns = [("user", "Hi"), ("assistant", "Marker7"), ("user", "Hi")]
        try:
            text = self.render(Chat([{"role": role, "content": words} for role, words in turns]))
        except InvalidRequestError:
            return None
        after = self.encode(text.partition("Marker7")[2].lstrip(), add_special_tokens=False)
        first = next((token for token in after if self.token_bytes(token).strip()), None)
        return first if first in self._added else None

    def name(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def _spell(self, token_id: int) -> bytes:
        if added := self._added.get(token_id):
            return str(added.content).encode()
        token = self._backend.id_to_token(token_id) or ""  # vocabularies are often padded
        if self._byte_of is not None:
            return b"".join(self._byte_of.get(letter) or letter.encode() for letter in token)
        if match := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(match[1])
        return token.replace("\u2581", " ").encode()

    def _with_images(self, message: Message) -> Message:
        content = message.get("content") or ""
        if not self._takes_parts:
            return {**message, "content": content.replace(IMAGE, f"{IMAGE}\n")}
        parts = [
            {"type": "image"} if text == IMAGE else {"type": "text", "text": text}
            for text in [*filter(None, re.split(f"({IMAGE})", content))] or [""]
        ]
        return {**message, "content": parts}

    def _check_template(self) -> None:
        try:
            self._apply_template([{"role": "user", "content": "Hi"}], {})
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(
                f"the chat template has an error on line {error.lineno}: {error.message}"
            ) from error
        except Exception:
            pass  # it may need other messages or variables

    def _apply_template(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        if not self._template:
            raise InvalidRequestError(
                "this model has no chat template: send a text completion, "
                "or give the server one with --chat-template",
                "messages",
            )
        # These are arguments of the renderer. The first would run a client's own template.
        for name in ("chat_template", "conversations", "messages", "return_assistant_tokens_mask"):
            if name in variables:
                raise InvalidRequestError(
                    f"chat_template_kwargs may not set {name}", "chat_template_kwargs"
                )
        continues = bool(variables.get("continue_final_message"))
        arguments = {"add_generation_prompt": not continues, **self._special_tokens, **variables}
        conversations: Any = [
            [self._with_images(m) for m in messages] if self._sees else [*messages]
        ]
        template = self._tool_template if variables.get("tools") else self._template
        rendered = render_jinja_template(conversations, chat_template=template, **arguments)
        return str(rendered[0][0])


def _from_folder(folder: Path) -> Any:
    import transformers

    settings = read_json(folder / "tokenizer_config.json")
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    if "auto_map" not in settings or hasattr(transformers, name):
        # With no config, AutoTokenizer would want to run the code that the model's config names.
        config = read_json(folder / "config.json")
        unknown = str(config.get("model_type")) not in transformers.CONFIG_MAPPING
        options = {"config": transformers.PreTrainedConfig()} if config and unknown else {}
        return transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, **options
        )
    if not (folder / "tokenizer.json").is_file():
        raise ValueError("it needs code of its own, which is never run; add a tokenizer.json")
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level vocabularies write a printable byte as itself, and the rest from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    letters = {chr(byte): byte for byte in printable}
    letters |= {chr(256 + index): byte for index, byte in enumerate(others)}
    return {letter: bytes([byte]) for letter, byte in letters.items()}
