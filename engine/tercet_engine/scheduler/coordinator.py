"""One sequence's caches of every kind, behind one interface, like vLLM's `KVCacheCoordinator`.

A *boundary* is a position in whole blocks. A prefix hit ends at one that every kind can serve.
Full attention can serve any, but windows and recurrent state would need too much memory for that.
They keep normal priority only for the boundaries that are likely to be hit: the *checkpoints* (near
the end of the prompt and of its last user message, and where it branches from another), the reply's
last, and those already hit.
"""

from collections import Counter

from tercet_engine.scheduler.block_hashes import BlockHashes
from tercet_engine.scheduler.block_tables import FullAttentionManager, SlidingWindowManager
from tercet_engine.scheduler.blocks import Allocation, BlockPool
from tercet_engine.scheduler.recurrent_state import SNAPSHOT_INTERVAL, RecurrentStateManager
from tercet_engine.types.plan import BlockTables, CacheGroups


def affordable_drafts(groups: CacheGroups, pool: BlockPool, spare_blocks: int) -> int:
    """Each draft token takes a state slot, at low priority, and may start a block in each table."""
    drafts = spare_blocks // (len(groups.windows) + groups.state_blocks)
    if groups.state_blocks:
        return min(drafts, pool.available_at_low_priority // groups.state_blocks)
    return drafts


class CacheCoordinator:
    def __init__(
        self, pool: BlockPool, groups: CacheGroups, hashes: BlockHashes, max_chunk: int
    ) -> None:
        self.tables: BlockTables = ((),) * len(groups.windows)
        self.room = 0
        """It needs no more blocks for this many tokens. Recurrent state always needs a slot."""
        self._block_size = block_size = hashes.block_size
        prompt_length, turn_start = len(hashes.request.prompt), hashes.request.turn_start
        managers = {
            window: SlidingWindowManager(pool, hashes, count, window, max_chunk)
            if window
            else FullAttentionManager(pool, hashes, count)
            for window, count in Counter(groups.windows).items()
        }
        # For each group: its manager, and which of that manager's tables it has.
        self._groups = [
            (managers[window], groups.windows[:index].count(window))
            for index, window in enumerate(groups.windows)
        ]
        self._attention = list(managers.values())
        self._full = managers.get(None)
        self._windows = [m for m in self._attention if isinstance(m, SlidingWindowManager)]
        self._state = None
        self._sparse: list[SlidingWindowManager | RecurrentStateManager] = [*self._windows]
        """The kinds that cannot serve every boundary."""
        if size := groups.state_blocks:
            self._state = RecurrentStateManager(pool, hashes, size)
            self._sparse.append(self._state)
        self.has_windows_or_state = bool(self._sparse)
        """If not, `commit` has work to do only when a block has filled."""
        self._managers = [self._full, *self._sparse] if self._full else [*self._sparse]
        # A block early, as a chat template may rewrite the prompt's last tokens in the next turn.
        self._ends = [end // block_size - 1 for end in (prompt_length, turn_start) if end]
        self._checkpoints = self._ends
        self._branch = 0  # how far full attention could have hit
        self._unused_hit = 0
        self._committed = 0  # tokens, or 0 if no step was committed since it was admitted
        self._table_blocks = self._table_tokens = 0

    @property
    def held(self) -> list[Allocation]:
        return [allocation for manager in self._managers for allocation in manager.held]

    @property
    def blocks_held(self) -> int:
        return self._table_blocks + self._state.blocks_held if self._state else self._table_blocks

    def blocks_needed(self, computed: int, end: int) -> int:
        """The most blocks that it will take beyond those it holds, on its way to `end` tokens."""
        needed = self._state.blocks_needed if self._state else 0
        if end > self._table_tokens:
            for manager in self._attention:
                needed += manager.blocks_needed(computed, end)
        return needed

    def transient_blocks(self, computed: int) -> int:
        """How many blocks it holds only until its steps in flight are committed."""
        behind = sum(manager.transient_blocks(computed) for manager in self._windows)
        return behind + (self._state.transient_blocks if self._state else 0)

    def next_hit_bound(self, computed: int) -> int:
        """Another sequence that is computing a block below this boundary is worth waiting for.

        It may be some way ahead, where only full attention could hit so far.
        """
        lookahead = SNAPSHOT_INTERVAL if self._state and not self._full else 1
        return max(computed // self._block_size + lookahead, self._branch + 1)

    def take_hit(self, computed: int, limit: int) -> int:
        """Skip over what is cached, up to the boundary `limit`. Returns the tokens it then has."""
        own = computed // self._block_size
        if limit <= own:
            return computed
        if self._full:
            limit = self._branch = self._full.longest_hit(own, limit)
        hit, previous = limit, None
        while hit != previous:  # until every kind agrees
            previous = hit
            for manager in self._sparse:
                hit = manager.longest_hit(own, hit)
        # Two prompts have this prefix, so there may be more.
        self._checkpoints = [*self._ends, *({self._branch} - {hit, *self._ends})]
        if hit == own:
            return computed
        for each in self._managers:
            each.take_hit(own, hit)
        self._unused_hit = hit
        self._update_tables()
        return hit * self._block_size

    def allocate(
        self, start: int, end: int, drafts: int, spare_blocks: int
    ) -> tuple[Allocation, tuple[tuple[int, Allocation], ...]]:
        """Make room for a chunk and its drafts. Returns the chunk's `state` and `saves`."""
        # Only now is a hit used, as a sequence that waits for another passes many.
        if hit := self._unused_hit:
            self._unused_hit = 0
            for window in self._windows:
                window.retain(hit)
            if self._state:
                self._state.use_hit(hit, self._checkpoints)
        if end + drafts > self._table_tokens:
            for manager in self._attention:
                manager.allocate(end + drafts)
            self._update_tables()
        if self._state:
            return self._state.allocate(start, end, drafts, self._checkpoints, spare_blocks)
        return (), ()

    def commit(self, start: int, end: int) -> None:
        """The oldest step in flight has computed these positions, not counting rejected drafts."""
        self._committed = end
        if self._state:
            self._state.commit(end, self._checkpoints)
        first, last = start // self._block_size, end // self._block_size
        if first < last:
            for manager in self._attention:
                manager.cache(range(first, last))
            for boundary in self._checkpoints:
                if first < boundary <= last:
                    self._retain(boundary)
                    if self._state and boundary not in self._ends:
                        self._state.count_hit(boundary)  # the other prompt has this prefix too
        # The next step in flight starts at `end`, and no rollback goes further back.
        for window in self._windows:
            if window.free_behind_window(end):
                self._update_tables()

    def rollback(self, start: int) -> None:
        """Undo the newest step in flight."""
        if self._state:
            self._state.rollback()
        self.truncate(start)

    def truncate(self, tokens: int) -> None:
        """Cut the block tables back to the first `tokens` tokens."""
        if self._table_tokens - tokens >= self._block_size:
            for manager in self._attention:
                manager.truncate(-(-tokens // self._block_size))
            self._update_tables()

    def free(self) -> None:
        """Give everything back. What a next turn will need becomes the most recently used."""
        last = self._committed // self._block_size
        for boundary in last, *self._checkpoints:
            if 0 < boundary <= last:
                self._retain(boundary)
        if self._state:
            self._state.free()
        self.truncate(0)
        self._committed = self._unused_hit = self._branch = 0

    def evict(self, tokens: int) -> None:
        """Take all that serves its first `tokens` tokens out of the prefix cache."""
        for manager in self._managers:
            manager.evict(tokens // self._block_size)

    def _retain(self, boundary: int) -> None:
        for manager in self._sparse:
            manager.retain(boundary)

    def _update_tables(self) -> None:
        # Most steps stay within a block, and then their chunks share these tables.
        self.tables = tuple([manager.table(index) for manager, index in self._groups])
        self._table_blocks = sum([len(manager.held) for manager, _ in self._groups])
        self._table_tokens = len(self.tables[0]) * self._block_size if self.tables else 0
        self.room = 0 if self._state else self._table_tokens
