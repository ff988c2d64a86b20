"""What every kind of model has for text: a tokenizer, a chat template, and their limits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from tercet_engine.formats.chat import Chat
from tercet_engine.inputs.images import ImageInputs, open_images
from tercet_engine.inputs.limits import check_ids
from tercet_engine.inputs.renderer import PromptRenderer
from tercet_engine.inputs.threads import TokenizerThreads
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.images import ImageSpan
from tercet_engine.types.options import SpecialTokens

MAX_TOKENIZED_CHARACTERS = 2**21


@dataclass(frozen=True, kw_only=True)
class TextInputs:
    tokenizer: Tokenizer
    renderer: PromptRenderer
    vocabulary: int
    context: int
    images: ImageInputs | None = None
    threads: TokenizerThreads = field(default_factory=TokenizerThreads)
    by_adapter: Mapping[int, Self] = field(default_factory=dict)
    """By index, for the LoRA adapters that have their own chat template or end tokens."""

    def for_adapter(self, adapter: int) -> Self:
        return self.by_adapter.get(adapter, self)

    async def tokenize_chat(self, chat: Chat) -> list[int]:
        chat, images = await open_images(chat, self.images, lambda tokens: None)

        def encode() -> list[int]:
            _check_size(chat.fewest_characters, "messages")
            _check_size(len(text := self.renderer.render(chat)), "messages")
            return self._encode_rendered(text, images)[0]

        return await self.threads.run(encode, [chat])

    async def tokenize_text(
        self, text: str, add_special_tokens: bool, special_tokens: SpecialTokens
    ) -> list[int]:
        _check_size(len(text), "prompt")

        def encode() -> list[int]:
            if special_tokens != "text":  # a bare prompt has no template, so its tags are its own
                return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
            before, after = self.tokenizer.bos_and_eos() if add_special_tokens else ([], [])
            return [*before, *self.tokenizer.encode_escaped(self.renderer.escape(text)), *after]

        return await self.threads.run(encode, [text])

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        def decode() -> str:
            check_ids(token_ids, self.vocabulary, "tokens")
            return self.tokenizer.decode(token_ids)

        return await self.threads.run(decode, [token_ids])

    def _encode_rendered(
        self, text: str, images: Sequence[ImageSpan]
    ) -> tuple[list[int], Sequence[ImageSpan]]:
        """The tokens of a rendered chat, and its images with their positions. This blocks."""
        if self.images:
            return self.images.tokenize(text, images)
        return self.tokenizer.encode_escaped(text), images


def _check_size(characters: int, param: str) -> None:
    if characters > MAX_TOKENIZED_CHARACTERS:
        limit = f"at most {MAX_TOKENIZED_CHARACTERS} characters are tokenized at once"
        raise InvalidRequestError(limit, param)
