"""Builds the kinds of tokenizer that only encoders have: BERT's and XLM-RoBERTa's."""

from collections.abc import Callable, Sequence
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer, decoders, models, normalizers
from tokenizers import pre_tokenizers as pre

_SPACE = "\u2581"

Settings = Callable[..., Any]
"""Gives the value of a key under `tokenizer.ggml`, or a default."""


def word_pieces(tokens: Sequence[str], types: Sequence[int]) -> list[str]:
    """The converter marks the pieces that begin a word, where BERT marks those that do not."""

    def original(token: str, kind: int) -> str:
        if kind == TokenType.CONTROL or (token.startswith("[") and token.endswith("]")):
            return token
        return token[1:] if token.startswith(_SPACE) else f"##{token}"

    return [*map(original, tokens, types)]


def wordpiece(vocabulary: dict[str, int], unknown: str | None, get: Settings) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=unknown or "[UNK]"))
    # Older files do not say. An uncased vocabulary has no capitals.
    lowercase = get("normalizer.lowercase", "A" not in vocabulary)
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=get("normalizer.strip_accents")
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre.BertPreTokenizer(), decoders.WordPiece()
    return tokenizer


def unigram(tokens: Sequence[str], types: Sequence[int], get: Settings) -> Tokenizer:
    scored = [*zip(tokens, get("scores"), strict=True)]
    unknown = get("unknown_token_id") or types.index(TokenType.UNKNOWN)
    tokenizer = Tokenizer(models.Unigram(scored, unknown))
    if table := get("precompiled_charsmap"):
        tokenizer.normalizer = normalizers.Precompiled(bytes(byte & 255 for byte in table))
    scheme = "always" if get("add_space_prefix", True) else "never"
    tokenizer.pre_tokenizer = pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace(_SPACE, scheme)])
    tokenizer.decoder = decoders.Metaspace(_SPACE, scheme)
    return tokenizer
