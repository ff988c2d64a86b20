"""The names of a sequence's prefixes in the prefix cache."""

from array import array
from hashlib import blake2b

from tercet_engine.types.plan import Request


class BlockHashes:
    """The hash of each full block of a growing list of tokens, computed when first asked for."""

    def __init__(self, request: Request, tokens: list[int], block_size: int) -> None:
        self.request = request
        self._tokens = tokens
        self.block_size = block_size
        self._hashes: list[bytes] = []

    def __getitem__(self, index: int) -> bytes:
        # Each hash covers the one before, so it names a whole prefix. It is a cryptographic one
        # because a collision would show one client's context to another.
        while len(self._hashes) <= index:
            start = len(self._hashes) * self.block_size
            end = start + self.block_size
            tokens = array("q", self._tokens[start:end]).tobytes()
            for span, key in self.request.extra_keys:
                if span.start < end and start < span.stop:
                    tokens += key
            parent = self._hashes[-1] if self._hashes else self._root()
            self._hashes.append(blake2b(parent + tokens, digest_size=16).digest())
        return self._hashes[index]

    def block_key(self, index: int, window: int | None) -> bytes:
        """The key of a block of keys and values, for the layers with this sliding window."""
        return b"window %d:%b" % (window, self[index]) if window else self[index]

    def state_key(self, boundary: int) -> bytes:
        """The key of the recurrent state after this many blocks."""
        return b"state:" + self[boundary - 1]

    def _root(self) -> bytes:
        """All that must agree, beside the tokens, for two requests to share a prefix."""
        client = self.request.client
        scope = self.request.adapter, client.tenant, client.cache_salt
        return blake2b(ascii(scope).encode(), digest_size=16).digest()
