"""Messages between an engine and its own processes, which are pickled, and so must be trusted."""

import pickle
import socket
import struct
from collections.abc import Iterator
from typing import Any

_LENGTH = struct.Struct("!Q")


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


def receive(connection: socket.socket) -> Any:
    [length] = _LENGTH.unpack(receive_exactly(connection, _LENGTH.size))
    return pickle.loads(receive_exactly(connection, length))


def take_messages(buffer: bytearray) -> Iterator[Any]:
    """Those that have arrived whole. They are removed from the buffer."""
    while len(buffer) >= _LENGTH.size:
        if len(buffer) < (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            return
        message = pickle.loads(buffer[_LENGTH.size : end])
        del buffer[:end]
        yield message


def receive_exactly(connection: socket.socket, length: int) -> bytearray:
    data = bytearray(length)
    rest = memoryview(data)
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionError("the connection has closed")
        rest = rest[count:]
    return data


def listen(host: str) -> socket.socket:
    """Listen on any free port of this one address."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family)
