"""`tercet chat`: a conversation in the terminal, over the WebSocket."""

import json
import re
import signal
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import trio
import trio_websocket
from rich.console import Console
from trio_websocket import WebSocketConnection

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a reply must not send escape sequences
_HELP = """\
/new    starts over
/help   shows this
/quit   quits, as do /exit and Ctrl-D
Ctrl-C  stops a reply"""


class ChatError(Exception):
    """The server cannot be used. The message is one line."""


class TerminalChat:
    """The prompt is read outside Trio, for line editing. So each turn has its own socket."""

    def __init__(
        self, address: str, api_key: str | None, system: str | None, options: Mapping[str, Any]
    ) -> None:
        self._url = _socket_url(address)
        self._headers = [(b"authorization", f"Bearer {api_key}".encode())] if api_key else []
        self._opening = [{"role": "system", "content": system}] if system else []
        self._messages = self._opening
        self._options = options
        self._notes = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self._interactive = sys.stdin.isatty()

    def run(self) -> None:
        trio.run(self._turn, None)  # only connects, to fail early
        if self._interactive:
            with suppress(ImportError):
                import readline  # noqa: F401  (importing it is what gives `input` a history)
            self._notes.print("Type a message, or /help.", style="dim")
        while True:
            try:
                if not self._handle_line(input("> " if self._interactive else "").strip()):
                    return
            except EOFError:
                return
            except KeyboardInterrupt:
                if not self._interactive:
                    raise
                # It may have been meant for a reply that has just ended.
                self._notes.print("\nCtrl-D quits.", style="dim")
            except ChatError as error:
                if not self._interactive:
                    raise
                self._notes.print(f"error: {error}", style="red")

    def ask_once(self, words: Sequence[str]) -> None:
        text = " ".join(f"\n{sys.stdin.read()}" if word == "-" else word for word in words)
        trio.run(self._turn, [*self._opening, {"role": "user", "content": text.strip()}])

    def _handle_line(self, line: str) -> bool:
        """Whether to go on."""
        if line in ("/exit", "/quit"):
            return False
        if line == "/new":
            self._messages = self._opening
        elif line == "/help":
            print(_HELP, flush=True)
        elif re.fullmatch(r"/[a-z]+", line):
            self._notes.print(f"{line} is not a command; /help lists them.", style="dim")
        elif line:
            messages = [*self._messages, {"role": "user", "content": line}]
            reply = trio.run(self._turn, messages)
            self._messages = [*messages, {"role": "assistant", "content": reply}]
        return True

    async def _turn(self, messages: list[dict[str, str]] | None) -> str:
        try:
            async with trio_websocket.open_websocket_url(
                self._url, extra_headers=self._headers
            ) as socket:
                ending, text = await self._ask(socket, messages) if messages else ({}, "")
        except trio_websocket.ConnectionRejected as error:
            raise ChatError(f"{self._url} refused: {_reason(error)}") from None
        except (trio_websocket.HandshakeError, OSError, ValueError):
            raise ChatError(f"cannot reach {self._url}: is `tercet serve` running?") from None
        if error_body := ending.get("error"):
            full = error_body.get("code") == "context_length_exceeded"
            raise ChatError(error_body["message"] + (" /new starts over." if full else ""))
        if ending.get("finish_reason") in ("cancelled", "length"):
            why = ending["stop_reason"] or ending["finish_reason"]
            self._notes.print(f"[stopped: {why}]", style="dim")
        return text

    async def _ask(
        self, socket: WebSocketConnection, messages: list[dict[str, str]]
    ) -> tuple[dict[str, Any], str]:
        """Print the reply as it comes. Returns its last message, and its text."""
        text, message = "", {"error": {"message": "the server closed the connection"}}
        chat = {"type": "chat", "id": "turn", "messages": messages, **self._options}
        with trio.open_signal_receiver(signal.SIGINT) as interrupts:
            async with trio.open_nursery() as nursery:
                with suppress(trio_websocket.ConnectionClosed):
                    await socket.send_message(json.dumps(chat))
                    nursery.start_soon(_cancel_at, interrupts, socket)
                    while (event := json.loads(await socket.get_message()))["type"] == "delta":
                        if reasoning := event["delta"].get("reasoning"):
                            self._notes.print(_CONTROL.sub("", reasoning), style="dim", end="")
                        text += (delta := event["delta"].get("content", ""))
                        print(_CONTROL.sub("", delta), end="", flush=True)
                    message = event
                nursery.cancel_scope.cancel()
        if text:
            print(flush=True)
        return message, text


async def _cancel_at(interrupts: AsyncIterator[int], socket: WebSocketConnection) -> None:
    with suppress(trio_websocket.ConnectionClosed):
        await anext(interrupts)
        await socket.send_message(json.dumps({"type": "cancel", "id": "turn"}))
        await anext(interrupts)  # the server is not answering
        with trio.move_on_after(1):
            await socket.aclose()


def _socket_url(address: str) -> str:
    """From a host and port, a base URL with or without /v1, or the socket's own URL."""
    scheme, _, rest = address.strip().rpartition("://")
    base = rest.rstrip("/").removesuffix("/chat/ws").removesuffix("/v1")
    return f"{'wss' if scheme in ('https', 'wss') else 'ws'}://{base}/v1/chat/ws"


def _reason(rejection: trio_websocket.ConnectionRejected) -> str:
    try:
        return str(json.loads(rejection.body or b"")["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return f"status {rejection.status_code}"
