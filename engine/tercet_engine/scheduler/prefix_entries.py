"""Which entries of the prefix cache a prompt could use, for moving them to the disk and back."""

from bisect import bisect
from collections.abc import Iterable, Set
from itertools import accumulate

from tercet_engine.scheduler.block_hashes import BlockHashes
from tercet_engine.scheduler.block_tables import window_start
from tercet_engine.scheduler.recurrent_state import SNAPSHOT_INTERVAL
from tercet_engine.types.plan import CacheGroups, Request


class PrefixEntries:
    """As in `CacheCoordinator`, a boundary is a position in whole blocks."""

    def __init__(self, request: Request, groups: CacheGroups, block_size: int) -> None:
        hashes = BlockHashes(request, list(request.prompt), block_size)
        indexes = range(len(request.prompt) // block_size)
        self._block_size, self._groups, self._length = block_size, groups, len(indexes)
        self._longest_hit = (len(request.prompt) - 1) // block_size  # the last token gives logits
        self._blocks = {
            window: [hashes.block_key(index, window) for index in indexes]
            for window in dict.fromkeys(groups.windows)
        }
        self._states = [hashes.state_key(i + 1) for i in indexes] if groups.state_blocks else []
        self.keys = [*(key for keys in self._blocks.values() for key in keys), *self._states]

    def to_restore(self, in_memory: Set[bytes], on_disk: Set[bytes], room: int) -> dict[bytes, int]:
        """The entries of the longest hit that takes `room` blocks, unless memory has as long a one.

        Here and below, each key comes with its number of blocks, and a prefix before what follows.
        """
        known = max((b for b in self._servable(in_memory) if b <= self._longest_hit), default=0)
        longer = [b for b in self._servable(in_memory | on_disk) if known < b <= self._longest_hit]
        fitting = longer[: bisect(longer, room, key=lambda b: sum(self._needed([b]).values()))]
        return self._needed(fitting[-1:])

    def to_save(self, present: Set[bytes], retained: Set[bytes], room: int) -> dict[bytes, int]:
        """A state, or a window's blocks, at every boundary would be too much. So this keeps the
        last, those where the scheduler expects a hit, and some at doubling distances from the end.
        """
        servable = self._servable(present)
        servable = servable[: bisect(servable, room, key=lambda b: sum(self._needed([b]).values()))]
        if not servable:
            return {}
        # A prompt that fills its last block cannot hit there itself.
        limits = {last := servable[-1], self._longest_hit}
        for step in (SNAPSHOT_INTERVAL << power for power in range(last.bit_length())):
            limits |= {last // step * step, (last // step - 1) * step}  # later turns share these
        chosen = {servable[place - 1] for limit in limits if (place := bisect(servable, limit))}
        boundaries = sorted(chosen.union(self._expected_hits(retained).intersection(servable)))
        while sum((entries := self._needed(boundaries)).values()) > room:
            del boundaries[0]
        return entries

    def _expected_hits(self, retained: Set[bytes]) -> set[int]:
        """Where a state is retained, or else where a run of a window's retained blocks ends."""
        if self._states:
            return {boundary for boundary, key in enumerate(self._states, 1) if key in retained}
        keys = next((keys for window, keys in self._blocks.items() if window), [])
        kept = {boundary for boundary, key in enumerate(keys, 1) if key in retained}
        return {boundary for boundary in kept if boundary + 1 not in kept}

    def _servable(self, present: Set[bytes]) -> list[int]:
        """The boundaries that a hit could end at, in rising order."""
        boundaries: Iterable[int] = range(1, self._length + 1)
        for window, keys in self._blocks.items():
            # For each boundary, how many blocks before it are present, up to the first gap.
            runs = [*accumulate(keys, lambda run, key: (run + 1) * (key in present), initial=0)]
            boundaries = [b for b in boundaries if runs[b] >= b - self._first_block(window, b)]
        return [b for b in boundaries if not self._states or self._states[b - 1] in present]

    def _needed(self, boundaries: Iterable[int]) -> dict[bytes, int]:
        entries: dict[bytes, int] = {}
        for boundary in boundaries:
            for window, keys in self._blocks.items():
                own = keys[self._first_block(window, boundary) : boundary]
                entries |= dict.fromkeys(own, self._groups.windows.count(window))
            if self._states:
                entries[self._states[boundary - 1]] = self._groups.state_blocks
        return entries

    def _first_block(self, window: int | None, boundary: int) -> int:
        return window_start(window, boundary * self._block_size, self._block_size) if window else 0
