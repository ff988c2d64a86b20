"""A caller's hold on its running requests. It lives on Trio's thread, and the bridge feeds it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeAlias

import trio

from tercet_engine.runtime.commands import Command, Grant, MarkStalled, Release
from tercet_engine.types.errors import EngineError, EngineStoppedError, OverloadedError
from tercet_engine.types.plan import Output, ReplyOutput

CREDIT = 256
"""The flow control: a reply is paused once it is this many tokens ahead of its reader."""


class Lease:
    """Owns the KV blocks of some requests, and the channel that their tokens arrive on."""

    def __init__(
        self,
        request_ids: Iterable[int],
        post: Callable[[Command], None],
        block_counts: Callable[[], Mapping[int, int]],
    ) -> None:
        self.queue_seconds: float | None = None
        self.on_reply_freed: Callable[[], None] = lambda: None
        self._block_counts = block_counts
        self._opened_at = trio.current_time()
        self._post = post
        self._next_receive_at = -math.inf
        self._interval = 0.0
        self._unread_at_last_check = False
        self._live = set(request_ids)  # not yet known to have given their blocks back
        self._read = dict.fromkeys(self._live, 0)
        self._all_free = trio.Event()
        # It needs no size limit, as the scheduler pauses a reply that is `CREDIT` tokens ahead.
        self._send, self._receive = trio.open_memory_channel[list[Output[Any]]](math.inf)
        self._unread: list[Output[Any]] = []  # it goes into the channel once, and grows until read
        self._growing: dict[int, list[int]] = {}  # by request: the plain tokens that end `_unread`
        self._is_open = True
        self._stop_message = "the request's scope has exited"
        self._stop_error: type[EngineError] = EngineStoppedError

    @property
    def blocks(self) -> int | None:
        """How many KV blocks its requests hold, or None if none of them is running."""
        block_counts = self._block_counts()
        held = [block_counts[request_id] for request_id in self._live if request_id in block_counts]
        return sum(held) if held else None

    @property
    def is_preempted(self) -> bool:
        """Whether it has run, and waits to run again."""
        return self.queue_seconds is not None and bool(self._live) and self.blocks is None

    async def receive(self) -> list[Output[Any]]:
        """Wait for output, and take all that has arrived."""
        outputs = []
        if trio.current_time() < self._next_receive_at:
            await trio.sleep_until(self._next_receive_at)
            outputs = self.take_arrived()
        try:
            outputs = outputs or await self._receive.receive()
        except trio.EndOfChannel:
            raise self._stop_error(self._stop_message) from None
        self._unread, self._growing = [], {}
        self._next_receive_at = trio.current_time() + self._interval
        self._unread_at_last_check = False
        return outputs

    def grant_credit(self, outputs: Iterable[ReplyOutput]) -> None:
        """Let replies run further ahead, as these tokens have been read."""
        for output in outputs:
            if output.end:  # it needs no more, and a failure has no tokens
                continue
            before = self._read[output.request_id]
            tokens = result if isinstance(result := output.result, list) else result.tokens
            self._read[output.request_id] = read = before + len(tokens)
            if read // (CREDIT // 2) > before // (CREDIT // 2):
                self._post(Grant(output.request_id, read + CREDIT))

    def take_arrived(self) -> list[Output[Any]]:
        """What has arrived, with no wait."""
        outputs = self._receive.receive_nowait() if self._unread else []
        self._unread, self._growing = [], {}
        return outputs

    def release_nowait(self, request_ids: Iterable[int]) -> None:
        """Stop work on these requests. This is harmless in any state."""
        if live := self._live.intersection(request_ids):
            self._post(Release(list(live)))

    def refuse(self, message: str) -> None:
        """Before its first step: release everything, and give the reader an `OverloadedError`."""
        self._stop_error, self._stop_message = OverloadedError, message
        self.release_nowait(self._live)
        self._close()

    async def aclose(self) -> None:
        """Release everything, and return only once the blocks are back."""
        self.release_nowait(self._live)
        self._close()
        # The wait is bounded: if the thread hangs, the step timeout ends every lease.
        with trio.CancelScope(shield=True):
            if self._read:  # a resumed reply may have needed no request
                await self._all_free.wait()

    def check_for_stall(self) -> None:
        """Tell the scheduler if output has been unread since the last check."""
        if self._unread_at_last_check:
            self._post(MarkStalled(list(self._live)))
        self._unread_at_last_check = bool(self._unread)

    def on_scheduled(self) -> None:
        if self.queue_seconds is None:
            self.queue_seconds = trio.current_time() - self._opened_at

    def on_token(self, request_id: int, token_id: int, interval: float) -> None:
        if request_id in self._growing:
            self._growing[request_id].append(token_id)
        elif self._is_open:
            self.on_output(Output(request_id, tokens := [token_id], None), interval)
            self._growing[request_id] = tokens

    def on_output(self, output: Output[Any], interval: float) -> None:
        self._interval = interval
        self._growing.pop(output.request_id, None)
        if self._is_open:  # or the token has raced the scope's exit
            if not self._unread:
                self._send.send_nowait(self._unread)
            self._unread.append(output)

    def on_freed(self, request_id: int) -> None:
        self._live.discard(request_id)
        self.on_reply_freed()
        if not self._live:
            self._all_free.set()

    def on_engine_stopped(self, message: str) -> None:
        self._stop_message = message
        self._close()
        self._live.clear()
        self._all_free.set()

    def _close(self) -> None:
        self._is_open, self._growing = False, {}
        self._send.close()


OpenLease: TypeAlias = Callable[[Sequence[Any]], AbstractAsyncContextManager[Lease]]
"""`Bridge.lease`, or a wrapper of it. The requests are of its scheduler's own type."""
