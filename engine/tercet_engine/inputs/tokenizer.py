"""A model's tokenizer. Safe to use from several threads."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import tokenizers

from tercet_engine.inputs import windows
from tercet_engine.inputs.escaping import BREAK
from tercet_engine.outputs.detokenizer import Detokenizer
from tercet_engine.types.errors import LoadError, as_load_error

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SURROGATE = re.compile("[\ud800-\udfff]")
_COUNTED_ABOVE = 2**21  # characters; the tokens of a shorter text are quick to make and to keep
_SETTINGS = (
    *("eos_token_id", "special_tokens_map", "split_special_tokens"),
    *("model_max_length", "truncation_side", "model_input_names"),
    *("chat_template", "response_template"),
)


class TokenizerData(NamedTuple):
    """All that is needed of transformers' tokenizer, which is slow to import."""

    fast: tokenizers.Tokenizer
    settings: Mapping[str, Any]


class Tokenizer:
    def __init__(
        self, source: Path | tokenizers.Tokenizer | TokenizerData, config: Mapping[str, Any] = {}
    ) -> None:
        """`source` may be a checkpoint's folder, or the library's tokenizer. `config` is then what
        `tokenizer_config.json` would have."""
        fast, settings = source if isinstance(source, TokenizerData) else _load(source, config)
        self.fast, self.settings = fast, settings
        self.fast.no_truncation()
        self.fast.no_padding()
        self.fast.encode_special_tokens = settings["split_special_tokens"]  # its JSON lacks this
        self.eos_token_id: int | None = settings["eos_token_id"]
        self.longest_token: int = settings["longest_token"]
        """In characters."""
        self.max_length: int = settings["model_max_length"]
        self.truncates_left: bool = settings["truncation_side"] == "left"
        self.gives_token_types = "token_type_ids" in settings["model_input_names"]
        self.special_tokens: Mapping[str, Any] = settings["special_tokens_map"]
        self.chat_templates: str | Mapping[str, str] | None = settings["chat_template"]
        self.response_template = settings["response_template"]
        self._added = self.fast.get_added_tokens_decoder()
        self.added_tokens = {str(added.content): token for token, added in self._added.items()}
        self.special_texts = [str(added.content) for added in self._added.values() if added.special]
        self._kept: dict[str, dict[int, str]] = {"": {}}  # the special tokens in each markup
        self._spellings: dict[int, bytes] = {}
        self._anchor = self.encode("a", add_special_tokens=False)
        self._byte_of = _byte_alphabet() if "ByteLevel" in repr(self.fast.decoder) else None

    def with_chat_settings(
        self, templates: Mapping[str, str], special_tokens: Mapping[str, str], response: Any
    ) -> Self:
        """The same vocabulary, with these tokens in their roles, and with any of these templates.

        `response` is the `response_template` that goes with them.
        """
        other = copy(self)
        other.special_tokens = {**self.special_tokens, **special_tokens}
        if "eos_token" in special_tokens:
            other.eos_token_id = self.fast.token_to_id(special_tokens["eos_token"])
        if templates:
            other.chat_templates, other.response_template = templates, response
        return other

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self.encode_all([text], add_special_tokens=add_special_tokens)[0]

    def encode_all(
        self, texts: Sequence[str], *, add_special_tokens: bool = True
    ) -> list[list[int]]:
        """Its memory follows the number of tokens, however many or long the texts are."""
        encoded = []
        for batch in in_batches(map(replace_surrogates, texts)):
            if len(batch[0]) > windows.WINDOW:
                before, after = self.bos_and_eos() if add_special_tokens else ([], [])
                encoded.append([*before, *windows.encode(self.fast, batch[0]), *after])
            else:  # the batch form is the one that gives up the GIL
                each = self.fast.encode_batch_fast(batch, add_special_tokens=add_special_tokens)
                encoded += [encoding.ids for encoding in each]
        return encoded

    def fewest_tokens(self, text: str, enough: int) -> int:
        """A lower bound, for refusing a huge text. It stops counting at `enough`."""
        fewest = len(text) // self.longest_token
        if fewest >= enough or len(text) <= _COUNTED_ABOVE:
            return fewest
        tokens = windows.encode(self.fast, replace_surrogates(text).replace(BREAK, ""))
        return sum(1 for _ in islice(tokens, enough))

    def cut(self, text: str, tokens: int) -> str:
        """The start of the text that its first so many tokens spell, in whole characters."""
        text = replace_surrogates(text)
        [encoding] = self.fast.encode_batch([text], add_special_tokens=False)
        if len(encoding) <= tokens:
            return text
        # A character's bytes may be in several tokens, each of which has all of it as its span.
        (_, end), (next_start, _) = encoding.offsets[tokens - 1 : tokens + 1]
        return text[: min(end, next_start)]

    def encode_within(self, text: str) -> list[int]:
        """Encode as in the middle of a text: some tokenizers put a space before the first word."""
        if text in self.added_tokens:
            return [self.added_tokens[text]]
        line, both = self.encode_all(["a\n", f"a\n{text}"], add_special_tokens=False)
        return both[len(line) :]

    def encode_escaped(self, text: str) -> list[int]:
        """No token spans a `BREAK`. None is added, as a chat template writes its own."""
        first, *rest = text.split(BREAK)
        # With a line before it, as some tokenizers put a space before the first word.
        start, line, *others = self.encode_all(
            [first, "a\n", *(f"a\n{part}" for part in rest)], add_special_tokens=False
        )
        for tokens in others:
            start += islice(tokens, len(line), None)
        return start

    def decode(self, token_ids: Sequence[int]) -> str:
        """Special tokens are kept."""
        return str(self.fast.decode_batch([list(token_ids)], skip_special_tokens=False)[0])

    def bos_and_eos(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before a text, and after it."""
        framed = self.encode("a", add_special_tokens=True)
        start = framed.index(self._anchor[0])
        return framed[:start], framed[start + len(self._anchor) :]

    def chat_template(self, *, with_tools: bool) -> str:
        """Empty if there is none. Some checkpoints have a second one, for chats with tools."""
        source = self.chat_templates
        if source and isinstance(source, Mapping):
            name = "tool_use" if with_tools and "tool_use" in source else "default"
            if name not in source:
                raise LoadError(
                    f"cannot choose a chat template: none of {', '.join(sorted(source))} is named "
                    "default; give one with --chat-template"
                )
            source = source[name]
        # A template that was copied into JSON or GGUF may have brought its file's byte-order mark.
        return str(source or "").removeprefix("\ufeff")

    def detokenizer(self, *, continues: bool, markup: str = "") -> Detokenizer:
        """For a reply that `continues` its prompt's text, or else starts a text of its own.

        It keeps the special tokens that occur in `markup`, as the output parser needs them.
        """
        if markup not in self._kept:
            self._kept[markup] = {
                token: added.content
                for token, added in self._added.items()
                if added.special and added.content in markup
            }
        prefix, kept = self._anchor if continues else (), self._kept[markup]
        return Detokenizer(self.fast, prefix, kept, self._added, self.token_bytes)

    def token_bytes(self, token_id: int) -> bytes:
        if token_id not in self._spellings:
            self._spellings[token_id] = self._spell(token_id)
        return self._spellings[token_id]

    def _spell(self, token_id: int) -> bytes:
        if added := self._added.get(token_id):
            return str(added.content).encode()
        token = self.fast.id_to_token(token_id) or ""  # vocabularies are often padded
        if self._byte_of is not None:
            return b"".join(self._byte_of.get(letter) or letter.encode() for letter in token)
        if match := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(match[1])
        return token.replace("\u2581", " ").encode()


def in_batches(texts: Iterable[str]) -> Iterator[list[str]]:
    """As many as fit in a window. A longer text comes alone."""
    batch: list[str] = []
    room = windows.WINDOW
    for text in texts:
        if batch and len(text) >= room:
            yield batch
            batch, room = [], windows.WINDOW
        batch.append(text)
        room -= len(text) + 1
    if batch:
        yield batch


def replace_surrogates(text: str) -> str:
    """JavaScript leaves half an emoji when it cuts a string. That becomes U+FFFD."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _load(source: Path | tokenizers.Tokenizer, config: Mapping[str, Any]) -> TokenizerData:
    import transformers  # this takes seconds, so it waits for the loading thread

    place = source if isinstance(source, Path) else "the model"
    with as_load_error(f"cannot load the tokenizer in {place}"):
        if isinstance(source, Path):
            from tercet_engine.checkpoints.tokenizer_files import load_tokenizer

            loaded = load_tokenizer(source)
        else:
            loaded = transformers.PreTrainedTokenizerFast(tokenizer_object=source, **config)
        settings = {name: getattr(loaded, name, None) for name in _SETTINGS}
        settings["longest_token"] = max(map(len, loaded.backend_tokenizer.get_vocab()))
        return TokenizerData(loaded.backend_tokenizer, settings)


def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level vocabularies write a printable byte as itself, and the rest from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    letters = {chr(byte): byte for byte in printable}
    letters |= {chr(256 + index): byte for index, byte in enumerate(others)}
    return {letter: bytes([byte]) for letter, byte in letters.items()}
