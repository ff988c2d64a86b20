"""A model's tokens as llguidance sees them, and its errors as a client should."""

from collections.abc import Collection, Mapping

from llguidance import LLMatcher, LLTokenizer

from tercet_engine.tokenizer import Tokenizer


class Vocabulary:
    """Making one keeps the GIL for up to seconds, so that is done while the model loads.

    Raises:
        ValueError: if llguidance cannot follow this tokenizer.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: Collection[int]) -> None:
        if not end_tokens:
            raise ValueError("it has no end token")
        self.model_size = size
        # A tokenizer may have tokens that its model lacks.
        self.tokens = LLTokenizer(
            tokenizer.as_json(), max(size, tokenizer.size), sorted(end_tokens)
        )
        self.special: Mapping[str, int] = {
            name: token
            for name, token in tokenizer.added_tokens.items()
            if self.tokens.is_special_token(token)
        }
        """A grammar has to name these by their ids: to it they are not text."""


def explain(matcher: LLMatcher) -> str:
    """Its error, without the lines of a grammar that the client never saw."""
    message = matcher.get_error().partition("\n   ")[0].partition("\n<state>")[0]
    if message.startswith("at "):
        message = message.partition(": ")[2]
    if message.startswith("NoExtension"):
        return "no text can satisfy it"
    return " ".join(message.split())[:300]
