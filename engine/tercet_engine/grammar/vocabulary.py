"""Builds llguidance's tokenizer for a model, and rewords llguidance's errors for clients."""

import re
from collections.abc import Collection, Container

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer


class GrammarVocabulary:
    """Building one can hold the GIL for seconds, so that is done while the model loads.

    Raises:
        ValueError: if llguidance cannot follow this tokenizer.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: Collection[int]) -> None:
        if not end_tokens:
            raise ValueError("it has no end token")
        self.model_size = size
        # A tokenizer may have tokens that its model lacks.
        settings = max(size, tokenizer.get_vocab_size()), sorted(end_tokens)
        source, added = tokenizer.to_str(), tokenizer.get_added_tokens_decoder()
        added_tokens = {str(token.content): index for index, token in added.items()}
        try:
            self.tokens = LLTokenizer(_unspellable(source, added_tokens), *settings)
        except ValueError:  # a renamed tag is also the result of a BPE merge
            self.tokens = LLTokenizer(source, *settings)
        self.special = {t: i for t, i in added_tokens.items() if self.tokens.is_special_token(i)}
        """A grammar has to name these by their ids: to it they are not text."""


def _unspellable(source: str, added_tokens: Container[str]) -> str:
    """The tokenizer's JSON, with added tokens such as `<think>` renamed so that no text matches.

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
