"""Checks a caller's prompt and settings against the model. It blocks, so a worker runs it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from tercet_engine.formats.chat_format import ChatFormat
from tercet_engine.grammar.lark_grammar import needs_grammar
from tercet_engine.grammar.vocabulary import GrammarVocabulary
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.types.chat import Chat
from tercet_engine.types.errors import ContextLengthError, InvalidRequestError, one_line
from tercet_engine.types.sampling import Sampling, with_defaults
from tercet_engine.vision.encoder import ImageEncoder, ImageSpan

Prompt: TypeAlias = str | Sequence[int] | Chat

_MAX_BIAS = 1e6  # the effect is complete long before, and a float32 cannot overflow


@dataclass(frozen=True)
class ModelText:
    """What a model can read and how it ends its replies."""

    tokenizer: Tokenizer
    vocabulary: int
    context: int
    end_tokens: frozenset[int]
    defaults: Sampling
    markup: ChatFormat = field(default_factory=ChatFormat)
    grammar_vocabulary: GrammarVocabulary | None = None
    image_encoder: ImageEncoder | None = None

    def render(self, chat: Chat, *, guided: bool = False) -> str:
        """`guided` says that the reply will have a grammar, even if its tools need none."""
        if chat.images and self.image_encoder is None:
            raise InvalidRequestError(
                "messages has an image, but this model takes none", "messages"
            )
        try:
            chat = self.markup.adapted(chat, guided=guided or needs_grammar(None, chat.tools))
        except (AttributeError, KeyError, TypeError) as error:
            raise InvalidRequestError(
                f"a message or a tool call is malformed: {one_line(error)}", "messages"
            ) from error
        return self.tokenizer.render(chat)

    def encode(self, source: str | Sequence[int], param: str = "prompt") -> tuple[int, ...]:
        """The prompt's tokens, which are in the vocabulary and leave room for a reply.

        With the `param` "messages", a text is taken for a chat that has been rendered.
        """
        if len(source) == 0:
            raise InvalidRequestError(f"{param} is empty", param)
        if isinstance(source, str):
            self.check_length(len(source) // self.tokenizer.longest_token, param, "at least ")
            # A template writes its own special tokens.
            source = self.tokenizer.encode(source, add_special_tokens=param != "messages")
            if not source:
                raise InvalidRequestError(f"{param} has no tokens", param)
        self.check_length(len(source), param)
        check_ids(source, self.vocabulary, param)
        return tuple(source)

    def encode_chat(
        self, text: str, images: Sequence[ImageSpan]
    ) -> tuple[tuple[int, ...], list[ImageSpan]]:
        """`encode` for a chat that has been rendered as `text`, with the places of its images."""
        if self.image_encoder is None:
            return self.encode(text, "messages"), []
        self.check_length(len(text) // self.tokenizer.longest_token, "messages", "at least ")
        token_ids, placed = self.image_encoder.lay_out(text, images)
        return self.encode(token_ids, "messages"), placed

    def resolve(self, sampling: Sampling) -> Sampling:
        """A checked copy with the model's defaults, which the caller can no longer change."""
        check_ids(sampling.logit_bias, self.vocabulary, "logit_bias")
        check_ids(sampling.stop_token_ids, self.vocabulary, "stop_token_ids")
        return replace(
            with_defaults(sampling, self.defaults),
            logit_bias={
                token: max(-_MAX_BIAS, min(bias, _MAX_BIAS))
                for token, bias in sampling.logit_bias.items()
            },
            stop_token_ids=tuple(set(sampling.stop_token_ids)),
        )

    def check_length(self, tokens: int, param: str, qualifier: str = "") -> None:
        if tokens >= self.context:
            # Client libraries recognise an overflow by these very phrases.
            raise ContextLengthError(
                f"The prompt is too long: it has {qualifier}{tokens} tokens, which with a reply "
                f"exceeds the context window. This model's maximum context length is "
                f"{self.context} tokens.",
                param,
            )


def param_of(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


def check_ids(token_ids: Collection[int], vocabulary: int, param: str) -> None:
    for token in token_ids:
        if not isinstance(token, int) or not 0 <= token < vocabulary:
            raise InvalidRequestError(
                f"{param} holds {token!r:.40}, but token ids run from 0 to {vocabulary - 1}", param
            )
