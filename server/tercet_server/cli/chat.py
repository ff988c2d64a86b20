"""`tercet chat`: a conversation with a running server, over the WebSocket."""

import json
import signal
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import Any

import trio
import trio_websocket
from trio_websocket import WebSocketConnection

from tercet_server.cli.terminal import ChatError, Messages, TerminalChat


class ServerChat(TerminalChat):
    """The prompt is read outside Trio, for line editing. So each turn has its own socket."""

    def __init__(
        self, address: str, api_key: str | None, system: str | None, options: Mapping[str, Any]
    ) -> None:
        super().__init__(system)
        self._url = _socket_url(address)
        self._headers = [(b"authorization", f"Bearer {api_key}".encode())] if api_key else []
        self._options = options

    def converse(self, *, keeps_history: bool) -> None:
        trio.run(self._turn, [])  # only connects, to fail early
        super().converse(keeps_history=keeps_history)

    def _generate(self, messages: Messages) -> str | None:
        ending = trio.run(self._turn, messages)
        if error := ending.get("error"):
            raise ChatError(
                error["message"], is_full=error.get("code") == "context_length_exceeded"
            )
        is_cut = ending["finish_reason"] in ("cancelled", "length")
        return ending["stop_reason"] or ending["finish_reason"] if is_cut else None

    async def _turn(self, messages: Messages) -> dict[str, Any]:
        try:
            async with trio_websocket.open_websocket_url(
                self._url, extra_headers=self._headers
            ) as socket:
                return await self._relay(socket, messages) if messages else {}
        except trio_websocket.ConnectionRejected as error:
            raise ChatError(f"{self._url} refused: {_reason(error)}") from None
        except (trio_websocket.HandshakeError, OSError, ValueError):
            raise ChatError(f"cannot reach {self._url}: is `tercet serve` running?") from None

    async def _relay(self, socket: WebSocketConnection, messages: Messages) -> dict[str, Any]:
        """Show the reply as it comes, and return its last message."""
        message = {"error": {"message": "the server closed the connection"}}
        chat = {"type": "chat", "id": "turn", "messages": messages, **self._options}
        with trio.open_signal_receiver(signal.SIGINT) as interrupts:
            async with trio.open_nursery() as nursery:
                with suppress(trio_websocket.ConnectionClosed):
                    await socket.send_message(json.dumps(chat))
                    nursery.start_soon(_cancel_at, interrupts, socket)
                    while (event := json.loads(await socket.get_message()))["type"] == "delta":
                        delta = event["delta"]
                        self._show(delta.get("reasoning", ""), delta.get("content", ""))
                    message = event
                nursery.cancel_scope.cancel()
        return message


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
