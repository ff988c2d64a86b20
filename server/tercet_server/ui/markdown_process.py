"""Runs the Markdown renderer in a process of its own.

A thread would share the GIL with the event loop and the step thread, and could not be stopped: a
few kilobytes can keep one of Pygments' regular expressions busy for minutes.
"""

import json
import signal
import sys
from contextlib import suppress
from subprocess import DEVNULL, PIPE

import trio

from tercet_engine import FairLimiter
from tercet_server.http.errors import ApiError

_COMMAND = sys.executable, "-P", "-m", "tercet_server.ui.markdown"


class MarkdownProcess:
    """It starts with the first text, again after it has died, and ends when the server does."""

    def __init__(self) -> None:
        self._turns = FairLimiter(1)
        self._process: trio.Process | None = None

    async def render(self, text: str) -> bytes:
        """`{"blocks": [...]}`, as JSON. Raises an `ApiError` if the text is over a limit."""
        async with self._turns:
            # A cancel would leave this answer for the next caller. The worker limits its own time.
            with trio.CancelScope(shield=True):
                answer = await self._exchange(f"{json.dumps(text)}\n".encode())
        if not answer:
            raise ApiError(422, "too_complex", "this text takes too much time or memory to format")
        return answer

    async def aclose(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            for pipe in filter(None, (process.stdin, process.stdout)):
                await pipe.aclose()
            await process.wait()

    async def _exchange(self, line: bytes) -> bytes | None:
        """None if the worker ends at one of its limits."""
        if self._process and self._process.poll() is not None:
            await self.aclose()
        # In its own session, so that a terminal's Ctrl+C leaves it running while the server drains.
        self._process = process = self._process or await trio.lowlevel.open_process(
            _COMMAND, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True
        )
        assert process.stdin
        assert process.stdout
        with suppress(trio.BrokenResourceError):
            await process.stdin.send_all(line)
        answer = bytearray()
        async for data in process.stdout:
            answer += data
            if answer.endswith(b"\n"):
                return bytes(answer)
        status = await process.wait()
        await self.aclose()
        if status in (-signal.SIGKILL, -signal.SIGTERM):  # not the text's fault: the page retries
            raise ApiError(503, "formatter_stopped", "the process that formats text was stopped")
        return None
