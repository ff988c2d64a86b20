"""What a request's sampling starts from: its random bits, and the checkpoint's token rules."""

from dataclasses import replace
from hashlib import blake2b

from tercet_engine.types.sampling import TokenRules


def keyed_bits(seed: int, key: int) -> int:
    """52 random bits that depend only on the two numbers."""
    digest = blake2b((seed % 2**64).to_bytes(8) + key.to_bytes(8), digest_size=8).digest()
    return int.from_bytes(digest) >> 12


def rules_within(rules: TokenRules, vocabulary: int) -> TokenRules:
    """Without the tokens that the model cannot sample."""
    return replace(
        rules,
        biases={token: bias for token, bias in rules.biases.items() if token < vocabulary},
        sequence_biases={s: b for s, b in rules.sequence_biases.items() if s[-1] < vocabulary},
        begin_suppress_tokens=[t for t in rules.begin_suppress_tokens if t < vocabulary],
    )
