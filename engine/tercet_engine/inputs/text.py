"""What every kind of model has for text: a tokenizer, a chat template, and their limits."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self, TypeVar

from tercet_engine.fair_limiter import FairLimiter
from tercet_engine.formats.chat import Chat, Infill
from tercet_engine.inputs.images import ImageInputs, open_images
from tercet_engine.inputs.limits import check_ids
from tercet_engine.inputs.renderer import PromptRenderer
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.images import ImageSpan
from tercet_engine.types.options import SpecialTokens

T = TypeVar("T")

MAX_TOKENIZED_CHARACTERS = 2**21
_LARGE_CHARACTERS = 2**16


@dataclass(frozen=True, kw_only=True)
class TextInputs:
    tokenizer: Tokenizer
    renderer: PromptRenderer
    vocabulary: int
    context: int
    images: ImageInputs | None = None
    by_adapter: Mapping[int, Self] = field(default_factory=dict)
    """By index, for the LoRA adapters that have their own chat template or end tokens."""
    _small: FairLimiter = field(default_factory=lambda: FairLimiter(4))
    _large: FairLimiter = field(default_factory=lambda: FairLimiter(2))

    def for_adapter(self, adapter: int) -> Self:
        return self.by_adapter.get(adapter, self)

    async def in_thread(self, work: Callable[[], T], inputs: Iterable[object]) -> T:
        """Large inputs have two threads of their own.

        So a small one never waits behind them, and the memory that tokenizing takes is bounded.
        """
        is_large = sum(map(_size, inputs)) > _LARGE_CHARACTERS
        return await (self._large if is_large else self._small).run_sync(work)

    async def tokenize_chat(self, chat: Chat) -> list[int]:
        chat, images = await open_images(
            self.renderer.with_defaults(chat), self.images, lambda _: None
        )

        def encode() -> list[int]:
            _check_size(chat.fewest_characters, "messages")
            _check_size(len(text := self.renderer.render(chat)), "messages")
            return self._encode_rendered(text, images)[0]

        return await self.in_thread(encode, [chat])

    async def tokenize_text(
        self, text: str, add_special_tokens: bool, special_tokens: SpecialTokens
    ) -> list[int]:
        _check_size(len(text), "prompt")

        def encode() -> list[int]:
            before, after = self._bos_and_eos if add_special_tokens else ([], [])
            if special_tokens == "text":
                return [*before, *self.tokenizer.encode_escaped(self.renderer.escape(text)), *after]
            # A bare prompt has no template, so its tags are its own.
            return [*before, *self.tokenizer.encode(text, add_special_tokens=False), *after]

        return await self.in_thread(encode, [text])

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        def decode() -> str:
            check_ids(token_ids, self.vocabulary, "tokens")
            return self.tokenizer.decode(token_ids)

        return await self.in_thread(decode, [token_ids])

    @cached_property
    def _bos_and_eos(self) -> tuple[list[int], list[int]]:
        return self.tokenizer.bos_and_eos()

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


def _size(prompt: object) -> int:
    """Anything else is not valid, which the work will report."""
    match prompt:
        case Chat(messages=[*messages]):
            return sum(_size(m.get("content")) for m in messages if isinstance(m, dict))
        case Infill(prefix, suffix):
            return _size(prefix) + _size(suffix)
        case str() | list() | tuple():
            return len(prompt)
    return 0
