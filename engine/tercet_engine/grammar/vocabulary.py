"""A model's tokens as llguidance sees them, and its errors as a client should."""

import re
from collections.abc import Collection, Container, Mapping

from llguidance import LLMatcher, LLTokenizer

from tercet_engine.inputs.tokenizer import Tokenizer


class GrammarVocabulary:
    """Making one keeps the GIL for up to seconds, so that is done while the model loads.

    Raises:
        ValueError: if llguidance cannot follow this tokenizer.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: Collection[int]) -> None:
        if not end_tokens:
            raise ValueError("it has no end token")
        self.model_size = size
        # A tokenizer may have tokens that its model lacks.
        settings = max(size, tokenizer.size), sorted(end_tokens)
        source = tokenizer.as_json()
        try:
            self.tokens = LLTokenizer(_unspellable(source, tokenizer.added_tokens), *settings)
        except ValueError:  # a tag is also made by a merge
            self.tokens = LLTokenizer(source, *settings)
        self.special: Mapping[str, int] = {
            name: token
            for name, token in tokenizer.added_tokens.items()
            if self.tokens.is_special_token(token)
        }
        """A grammar has to name these by their ids: to it they are not text."""


def _unspellable(source: str, added_tokens: Container[str]) -> str:
    """The tokenizer's JSON, with each tag renamed so that no text is tokenized as it.

    llguidance tokenizes the text that a grammar forces. If that gave a tag's own token, it would
    allow nothing else, and then refuse it for not being text.
    """

    def rename(tag: re.Match[str]) -> str:
        return f"{tag[0][:2]}\ufdd0{tag[0][2:]}" if tag[0][1:-1] in added_tokens else tag[0]

    return re.sub(r'"(?!<0x)[<\[][^"\\]+[>\]]"', rename, source)


def explain(matcher: LLMatcher) -> str:
    """Its error, without the lines of a grammar that the client never saw."""
    message = matcher.get_error().partition("\n   ")[0].partition("\n<state>")[0]
    if message.startswith("at "):
        message = message.partition(": ")[2]
    if message.startswith("NoExtension"):
        return "no text can satisfy it"
    return " ".join(message.split())[:300]
