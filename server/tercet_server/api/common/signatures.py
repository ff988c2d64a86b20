"""Carries reasoning to the next turn inside the opaque string that a client sends back.

That is Anthropic's `signature` and OpenAI's `encrypted_content`. It needs no state or secret on the
server, so any replica can read it, also after a restart. It is encoded, not encrypted. Nor is it
compressed, so it never holds more text than its own length.
"""

from base64 import b64decode, b64encode
from hashlib import blake2b

_CHECKSUM_BYTES = 9


def signature_of(reasoning: str) -> str:
    data = reasoning.encode(errors="replace")
    return b64encode(_checksum(data) + data).decode()


def reasoning_in(signature: str) -> str:
    """Empty if it is damaged or another server's, which must not end a conversation."""
    try:
        decoded = b64decode(signature)
    except ValueError:
        return ""
    checksum, data = decoded[:_CHECKSUM_BYTES], decoded[_CHECKSUM_BYTES:]
    return data.decode(errors="replace") if checksum == _checksum(data) else ""


def _checksum(data: bytes) -> bytes:
    return blake2b(data, digest_size=_CHECKSUM_BYTES).digest()
