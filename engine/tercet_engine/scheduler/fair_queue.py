"""The waiting requests, and whose turn is next.

Each client has a virtual token counter (Sheng et al., 2024): the tokens computed for it, over its
weight. The next request to start is of the tenant with the lowest, and of its user with the lowest.
"""

import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Generic

from tercet_engine.scheduler.client_queue import ClientQueue, Entry
from tercet_engine.types.client import Client

# A running reply counts as this many more tokens. So a client with none running goes first, and
# when several replies end together, one client does not replace them all.
_TOKENS_PER_REPLY = 64


class _Share(Generic[Entry]):
    """A node in the tree of everyone, tenants and users. It lasts while it has requests."""

    def __init__(self) -> None:
        self.weight: float = 1
        self.max_running: float = math.inf
        self.tokens = 0.0
        self.running = self.waiting = 0
        self.queue = ClientQueue[Entry]()  # a user's
        self.children: dict[str, _Share[Entry]] = {}
        self.backlogged: dict[_Share[Entry], None] = {}  # children, in the order for ties
        self.floor = 0.0
        """No child's counter is below this, so none can save up by being idle."""

    def join(self, name: str) -> "_Share[Entry]":
        """One more request waits, of the child that this returns."""
        child = self.children.get(name) or self.children.setdefault(name, _Share())
        if not child.waiting:
            # It starts level with those that wait. What was used while none did is forgotten.
            rivals = [each.tokens for each in self.backlogged if each.max_running == math.inf]
            level = min(rivals) if rivals else max(each.tokens for each in self.children.values())
            self.floor = max(self.floor, level)
            child.tokens = max(child.tokens, self.floor)
            self.backlogged[child] = None
        child.waiting += 1
        return child

    def change(self, name: str, waiting: int, running: int) -> "_Share[Entry]":
        child = self.children[name]
        child.waiting += waiting
        child.running += running
        if waiting:
            del self.backlogged[child]
            if child.waiting:
                self.backlogged[child] = None
        if not (child.waiting or child.running):
            # Or clients that come once each would always be at the floor, and starve the others.
            self.floor += max(child.tokens - self.floor, 0) / len(self.children)
            del self.children[name]
        return child

    def charge(self, name: str, tokens: int) -> "_Share[Entry]":
        child = self.children[name]
        child.tokens = max(child.tokens, self.floor) + tokens / child.weight
        return child

    def in_turn(self) -> Iterator["_Share[Entry]"]:
        """The children that wait, and may start a reply."""
        others = []
        for child in self.backlogged:
            if not child.running and child.tokens <= self.floor:
                yield child  # none can be ahead of it, so a long queue need not be sorted
            elif child.running < child.max_running:
                others.append(child)
        yield from sorted(others, key=self._cost)

    def _cost(self, child: "_Share[Entry]") -> float:
        return max(child.tokens, self.floor) + child.running * _TOKENS_PER_REPLY / child.weight


class FairQueue(Generic[Entry]):
    """It is also told which requests run, and what they use."""

    def __init__(self) -> None:
        self._all = _Share[Entry]()
        self._by_id: dict[int, Entry] = {}

    def __len__(self) -> int:
        return len(self._by_id)

    def get(self, request_id: int) -> Entry | None:
        return self._by_id.get(request_id)

    def add(self, entry: Entry) -> None:
        client = entry.request.client
        self._by_id[entry.request.id] = entry
        tenant = self._all.join(client.tenant)
        tenant.weight, tenant.max_running = client.weight, client.max_running or math.inf
        tenant.join(client.user).queue.add(entry)

    def __delitem__(self, request_id: int) -> None:
        entry = self._by_id.pop(request_id)
        self._change(entry.request.client, waiting=-1).queue.remove(entry)

    def start(self, entry: Entry) -> None:
        """It leaves the queue, and counts as running until `stop`."""
        self._change(entry.request.client, running=1)
        del self[entry.request.id]

    def stop(self, entry: Entry) -> None:
        self._change(entry.request.client, running=-1)

    def charge(self, client: Client, tokens: int) -> None:
        self._all.charge(client.tenant, tokens).charge(client.user, tokens)

    def charge_each(self, clients: Iterable[Client]) -> None:
        """One token each time that a client occurs."""
        for (tenant, user), tokens in Counter([(c.tenant, c.user) for c in clients]).items():
            self._all.charge(tenant, tokens).charge(user, tokens)

    def usage(self, client: Client) -> tuple[float, float]:
        """Lower for a client that has had less. It must have a request that waits or runs."""
        tenant = self._all.children[client.tenant]
        return tenant.tokens, tenant.children[client.user].tokens

    def waits_at_limit(self, client: Client) -> bool:
        """Whether its tenant has requests that wait, and may start no more."""
        tenant = self._all.children[client.tenant]
        return tenant.waiting > 0 and tenant.running >= tenant.max_running

    def first(self, running: Mapping[int, int], skipped: Container[int]) -> Entry | None:
        """The one whose turn it is. Both arguments are by group."""
        for tenant in self._all.in_turn():
            for user in tenant.in_turn():
                if entry := user.queue.first(running, skipped):
                    return entry
        return None

    def _change(self, client: Client, waiting: int = 0, running: int = 0) -> _Share[Entry]:
        tenant = self._all.change(client.tenant, waiting, running)
        return tenant.change(client.user, waiting, running)
