"""A minimal HTTP client. It uses little CPU, and can close, reset or stall its connection."""

import json
import socket
import struct
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

import h11
import trio

_LOOPBACK = "127.0.0.1"


def request_bytes(path: str, body: Any = None, headers: Mapping[str, str] | None = None) -> bytes:
    """Encode a GET, or a POST if there is a body. For a DELETE, pass the path as "DELETE /path"."""
    return b"".join(_head_and_body(path, body, headers))


def _head_and_body(path: str, body: Any, headers: Mapping[str, str] | None) -> tuple[bytes, bytes]:
    target = path if path.startswith("DELETE ") else f"{'GET' if body is None else 'POST'} {path}"
    data = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
    fields = {"host": "localhost", "content-length": str(len(data)), **(headers or {})}
    lines = [f"{target} HTTP/1.1"]
    lines += [f"{name}: {value}" for name, value in fields.items()]
    return "\r\n".join([*lines, "", ""]).encode("latin-1"), data


def reset_on_close(stream: trio.SocketStream) -> None:
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


async def connect(
    port: int, *, host: str = _LOOPBACK, small_window: bool = False
) -> trio.SocketStream:
    """`small_window` shrinks the receive buffer, so that not reading soon causes backpressure."""
    client = trio.socket.socket()
    try:
        if small_window:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        await client.connect((host, port))
    except BaseException:
        client.close()
        raise
    return trio.SocketStream(client)


class Response:
    """Reads one response from a stream lazily, so that a caller can stop reading partway."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.status = 0
        self.headers: dict[str, str] = {}
        self.comments = 0
        self.done = False
        """Whether an event stream has ended with [DONE]."""
        self._buffer = b""
        self._parser = h11.Connection(h11.CLIENT)
        self._parser.send(h11.Request(method="GET", target="/", headers=[("host", "localhost")]))

    async def head(self) -> int:
        while not self.status:
            if isinstance(event := await self._next(), h11.Response):
                self.status = event.status_code
                self.headers = {name.decode(): value.decode() for name, value in event.headers}
        return self.status

    async def read(self) -> bytes:
        await self.head()
        while await self._fill():
            pass
        return self._buffer

    async def json(self) -> Any:
        return json.loads(await self.read())

    def __aiter__(self) -> "Response":
        return self

    async def __anext__(self) -> Any:
        """The next server-sent event's JSON."""
        await self.head()
        while True:
            while b"\n\n" not in self._buffer:
                if not await self._fill():
                    raise StopAsyncIteration
            event, self._buffer = self._buffer.split(b"\n\n", 1)
            if event.startswith(b":"):
                self.comments += 1
            elif event == b"data: [DONE]":
                self.done = True
            else:
                return json.loads(event.partition(b"data: ")[2])

    async def _fill(self) -> bool:
        if self._parser.their_state is not h11.SEND_BODY:
            return False
        if isinstance(event := await self._next(), h11.Data):
            self._buffer += event.data
        return isinstance(event, h11.Data)

    async def _next(self) -> Any:
        while (event := self._parser.next_event()) is h11.NEED_DATA:
            self._parser.receive_data(await self.stream.receive_some())
        return event


@asynccontextmanager
async def open_request(
    port: int,
    path: str,
    body: Any = None,
    headers: Mapping[str, str] | None = None,
    *,
    host: str = _LOOPBACK,
    small_window: bool = False,
) -> AsyncIterator[Response]:
    """Send a request on a new connection, and disconnect when the block exits."""
    if host != _LOOPBACK:
        headers = {"host": f"{host}:{port}", **(headers or {})}
    async with await connect(port, host=host, small_window=small_window) as stream:
        # Copying a flood's bodies would stall this process, and with it the other clients.
        for part in _head_and_body(path, body, headers):
            await stream.send_all(part)
        yield Response(stream)


async def fetch(
    port: int,
    path: str,
    body: Any = None,
    headers: Mapping[str, str] | None = None,
    *,
    host: str = _LOOPBACK,
) -> Response:
    """Send a request and read the whole response."""
    async with open_request(port, path, body, headers, host=host) as response:
        await response.read()
    return response


async def read_metrics(port: int) -> dict[str, float]:
    """Each metric, by its name without `tercet_`, summed over its labels."""
    totals: dict[str, float] = {}
    for line in (await (await fetch(port, "/metrics")).read()).decode().splitlines():
        if not line.startswith("#"):
            series, _, value = line.rpartition(" ")
            name = series.partition("{")[0].removeprefix("tercet_")
            totals[name] = totals.get(name, 0) + float(value)
    return totals


async def metrics_reach(
    port: int, condition: Callable[[dict[str, float]], object]
) -> dict[str, float]:
    with trio.fail_after(60):
        while not condition(metrics := await read_metrics(port)):  # noqa: ASYNC110
            await trio.sleep(0.005)
    return metrics


def idle(metrics: Mapping[str, float]) -> bool:
    return not any(metrics[n] for n in ("kv_blocks_held", "requests_running", "requests_waiting"))
