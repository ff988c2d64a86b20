"""Starts workers or a replica: on this machine, or through Ray. They last as long as the block."""

import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import trio

from tercet_engine.distributed import wire
from tercet_engine.distributed.children import Children, open_children
from tercet_engine.distributed.group import Worker
from tercet_engine.types.errors import LoadError, WorkersLostError, one_line
from tercet_engine.types.options import EngineOptions

_MIN_PLACEMENT_SECONDS = 60  # a cluster may have to find another machine
_CONNECTING_SECONDS = 10


def launch(
    module: str, names: Sequence[str], options: EngineOptions
) -> AbstractAsyncContextManager[list[Worker]]:
    """A process for each name, which runs the module's `work`. They share `options.tp` devices."""
    return _on_ray(module, names, options) if options.ray else _here(module, names)


@asynccontextmanager
async def _here(module: str, names: Sequence[str]) -> AsyncIterator[list[Worker]]:
    async with open_children() as children:
        started = [children.start(module, 2) for _ in names]
        yield [
            Worker(f"{names[rank]} (process {pid})", "127.0.0.1", rank, *connections)
            for rank, (pid, connections) in enumerate(started)
        ]


@asynccontextmanager
async def _on_ray(
    module: str, names: Sequence[str], options: EngineOptions
) -> AsyncIterator[list[Worker]]:
    """Ray's driver is a process of its own, as it would take over this one's signals and exit.

    When that process ends, Ray takes back its actors and their placement group.
    """
    async with open_children() as children:
        _, [driver] = children.start("tercet_engine.distributed.ray_driver", 1)
        on_cpu = options.device == "cpu" or options.backend.startswith("cpu")
        seconds = max(options.step_timeout, _MIN_PLACEMENT_SECONDS)
        try:
            device = "cpu" if on_cpu else options.device
            sizes = len(names), options.tp // len(names)
            driver.sendall(
                wire.frame((options.ray, module, *sizes, device, options.threads, seconds))
            )
            with trio.fail_after(2 * seconds):
                await trio.lowlevel.wait_readable(driver)
            addresses = wire.receive(driver)  # it comes in one write
            if isinstance(addresses, LoadError):
                raise addresses
            workers = [await _connect(children, names[i], *at) for i, at in enumerate(addresses)]
        except (OSError, trio.TooSlowError) as error:
            raise WorkersLostError(f"Ray's workers did not start: {one_line(error)}") from error
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_watch, driver)
            yield workers
            nursery.cancel_scope.cancel()


async def _connect(
    children: Children, name: str, host: str, port: int, pid: int, key: bytes
) -> Worker:
    for _ in "calls", "heartbeat":
        with trio.fail_after(_CONNECTING_SECONDS):
            async with await trio.open_tcp_stream(host, port) as stream:
                await stream.send_all(key)
                children.sockets.append(socket.socket(fileno=socket.dup(stream.socket.fileno())))
                children.sockets[-1].setblocking(True)
    # Ray shows each worker only its own GPU.
    return Worker(f"{name} (process {pid} on {host})", host, 0, *children.sockets[-2:])


async def _watch(driver: socket.socket) -> None:
    await trio.lowlevel.wait_readable(driver)
    raise WorkersLostError("Ray has lost a worker, or its cluster")
