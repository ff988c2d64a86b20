"""The latest replies to each key, for drafts: agents repeat themselves."""

from collections import deque
from collections.abc import Sequence

from cachetools import LRUCache

from tercet_engine.speculation.lookup import as_text
from tercet_engine.types.client import Client

MAX_TOKENS, _MAX_REPLIES = 2**15, 256  # for each key
_MAX_TENANTS = 1024


class ReplyHistory:
    """Each key has its own room, so that an eviction does not tell it how much another has sent."""

    def __init__(self) -> None:
        self._replies = LRUCache[str, deque[tuple[str, str]]](_MAX_TENANTS)  # salts and texts

    def text_for(self, client: Client) -> str:
        replies = self._replies.get(client.tenant, ())
        return "".join([text for salt, text in replies if salt == client.cache_salt])

    def add(self, client: Client, output: Sequence[int]) -> None:
        replies = self._replies.setdefault(client.tenant, deque(maxlen=_MAX_REPLIES))
        replies.append((client.cache_salt, as_text(output[-MAX_TOKENS:])))
        excess = sum([len(text) for _, text in replies]) - MAX_TOKENS
        while excess > 0:
            excess -= len(replies.popleft()[1])
