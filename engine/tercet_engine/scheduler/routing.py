"""Chooses a request's replica: by its prefix, and then by load."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, takewhile
from typing import TypeVar

from cachetools import LRUCache

from tercet_engine.types.plan import Request

T = TypeVar("T")

_KEY_TOKENS = 16
# A replica is much busier than another once it has this many more replies, and half as many again.
_EXTRA_REPLIES = 4


def prefix_keys(request: Request, output: Sequence[int] = ()) -> list[int]:
    """One for each prefix of whole blocks. They only guide routing, so the hash may be weak."""
    client, tokens = request.client, (*request.prompt, *output)
    root = hash((request.adapter, client.tenant, client.cache_salt))
    blocks = zip(*[iter(tokens)] * _KEY_TOKENS, strict=False)
    keys = [*accumulate(map(hash, blocks), lambda *pair: hash(pair), initial=root)][1:]
    for span, key in request.extra_keys:
        first = span.start // _KEY_TOKENS
        keys[first:] = [hash((k, key)) for k in keys[first:]]
    return keys


class SeenPrefixes:
    """What a replica has been sent lately, which is likely to be in its prefix cache."""

    def __init__(self, blocks: int) -> None:
        self._keys = LRUCache[int, bool](max(blocks, 1))

    def add(self, keys: Sequence[int]) -> None:
        self._keys.update(dict.fromkeys(reversed(keys), True))  # a prefix outlasts its end

    def hit(self, keys: Sequence[int]) -> int:
        """In blocks."""
        return sum(1 for _ in takewhile(self._keys.__contains__, keys))


def choose_replica(hits: Mapping[T, int], loads: Mapping[T, int]) -> T:
    """The longer a hit, the busier its replica may be. One block is often just a template's."""
    idlest = min(loads, key=lambda each: (loads[each], -hits[each]))

    def is_worth_it(each: T) -> bool:
        allowed = min(hits[each] - hits[idlest] - 1, _EXTRA_REPLIES + loads[idlest] // 2)
        return loads[each] - loads[idlest] <= allowed

    return max(filter(is_worth_it, loads), key=lambda r: (hits[r], -loads[r]), default=idlest)
