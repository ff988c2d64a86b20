"""Checks tokens against a model's context and vocabulary."""

from collections.abc import Collection

from tercet_engine.types.errors import ContextLengthError, InvalidRequestError

MAX_CHARACTERS_PER_TOKEN = 64  # far more than any text has


def too_long(
    problem: str, context: int, param: str, advice: str = "", tokens: int | None = None
) -> ContextLengthError:
    # Client libraries recognise an overflow by these very phrases.
    error = ContextLengthError(
        f"The prompt is too long: {problem} exceeds the context window. "
        f"This model's maximum context length is {context} tokens.{advice}",
        param,
    )
    error.tokens, error.limit = tokens, context
    return error


def check_length(tokens: int, context: int, param: str, *, at_least: bool = False) -> None:
    """A prompt must leave room for one token of a reply."""
    if tokens >= context:
        count = f"at least {tokens}" if at_least else tokens
        raise too_long(f"it has {count} tokens, which with a reply", context, param, tokens=tokens)


def check_ids(token_ids: Collection[int], vocabulary: int, param: str) -> None:
    for token in token_ids:
        if not isinstance(token, int) or not 0 <= token < vocabulary:
            raise InvalidRequestError(
                f"{param} holds {token!r:.40}, but token ids run from 0 to {vocabulary - 1}", param
            )
