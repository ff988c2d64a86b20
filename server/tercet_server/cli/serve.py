"""Puts the server together, and runs it as a process: its port, signals and exit status."""

import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import NoReturn

import hypercorn.trio
import psutil
import structlog
import trio
from hypercorn.config import Config
from hypercorn.typing import ASGIReceiveCallable, ASGISendCallable, Scope

from tercet_server.api.common.state import ServerState
from tercet_server.application import Application
from tercet_server.cli.garbage_collection import collect_as_memory_grows, import_and_freeze
from tercet_server.cli.settings import Settings, read_settings
from tercet_server.http.access import AccessControl, is_loopback
from tercet_server.http.connection import install_connections
from tercet_server.models.manager import ModelManager
from tercet_server.models.settings import SettingsError
from tercet_server.requests.images import ImageFetcher
from tercet_server.requests.store import ResponseStore
from tercet_server.requests.tracker import RequestTracker
from tercet_server.telemetry.logs import configure_logging
from tercet_server.telemetry.metrics import Metrics

logger = structlog.get_logger(__name__)

_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 20  # longer than the SDKs keep an idle connection


async def serve(settings: Settings) -> None:
    """Run `tercet serve`, which ends by exiting the process."""
    # The port comes first: nobody should wait for a download to hear that it is taken.
    with _listen(settings.host, settings.port) as listener:
        process = _Process(settings, [listener.getsockname()[:2]])
        config = Config()
        config.bind = [f"fd://{listener.detach()}"]
    config.backlog = _BACKLOG
    config.keep_alive_timeout = _KEEP_ALIVE_SECONDS
    config.errorlog = logging.getLogger("hypercorn.error")
    async with trio.open_nursery() as nursery:
        await nursery.start(process.run)
        await hypercorn.trio.serve(process.application, config)


class HypercornApp:
    """The same server, for the `hypercorn` command. It starts with the ASGI lifespan."""

    _process: "_Process"

    async def __call__(
        self, scope: Scope, receive: ASGIReceiveCallable, send: ASGISendCallable
    ) -> None:
        if scope["type"] != "lifespan":
            await self._process.application(scope, receive, send)
            return
        # A failed lifespan would leave Hypercorn serving errors, or exiting with 0.
        if not trio.lowlevel.in_trio_task():
            fail("Tercet runs on Trio: use -k trio")
        try:
            self._process = _Process(read_settings(), _listening_addresses())
        except SettingsError as error:
            fail(str(error))
        async with trio.open_nursery() as nursery:
            await nursery.start(self._process.run)
            await self._process.application(scope, receive, send)
            _exit(0)


def create_application(settings: Settings, *, exposed: bool) -> Application:
    """Its models load once `application.server.models` runs."""
    has_admin_key = settings.admin_key is not None
    models = ModelManager(settings.model, settings, settings.drain_timeout, has_admin_key)
    metrics = Metrics([model.id for model in models], models.statistics)
    images = ImageFetcher(settings.allow_image_urls, settings.max_body_bytes)
    server = ServerState(
        models=models,
        requests=RequestTracker(models, images, metrics, settings.request_timeout),
        metrics=metrics,
        store=ResponseStore(settings.store_bytes, settings.store_seconds),
        # Parsing holds the GIL, so more threads would only starve the event loop.
        parser_threads=trio.CapacityLimiter(2),
        max_body_bytes=settings.max_body_bytes,
        has_api_key=settings.api_key is not None,
        has_admin_key=has_admin_key,
    )
    keys, hosts = (settings.api_key, settings.admin_key), [settings.host, *settings.allow_host]
    access = AccessControl(*keys, settings.allow_origin, hosts, exposed=exposed)
    return Application(server, access, settings.stall_timeout)


class _Process:
    def __init__(self, settings: Settings, addresses: Sequence[tuple[str, int]]) -> None:
        exposed = not all(is_loopback(host) for host, _ in addresses)
        self.application = create_application(settings, exposed=exposed)
        self._server = self.application.server
        self._settings, self._drain_timeout = settings, settings.drain_timeout
        configure_logging()
        install_connections(settings.stall_timeout, settings.max_body_bytes)
        _raise_descriptor_limit()
        urls = [f"http://{f'[{host}]' if ':' in host else host}:{port}" for host, port in addresses]
        logger.info("loading", model=", ".join(settings.model), url=", ".join(urls))
        if exposed and settings.api_key is None:
            logger.warning("anyone who can reach this address can use the server: set --api-key")

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Hold the models until a signal or a failure, then drain, and exit the process."""
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async with trio.open_nursery() as nursery:
                await nursery.start(self._manage_memory)
                nursery.start_soon(self._server.models.run)
                nursery.start_soon(self._exit_when_given_up)
                task_status.started()
                await anext(signals)
                nursery.start_soon(_exit_at_next, signals)
                logger.info("draining; a second signal exits at once", seconds=self._drain_timeout)
                await self._server.requests.drain(self._drain_timeout)
                await self._server.models.flush()
                _exit(0)

    async def _manage_memory(self, task_status: trio.TaskStatus[None]) -> None:
        async with self._server.models.load_lock:  # no model loads until the imports are frozen
            task_status.started()
            await import_and_freeze(self._settings)
        await self._server.models.loaded.wait()
        await collect_as_memory_grows(self._server.requests.is_idle)

    async def _exit_when_given_up(self) -> None:
        await self._server.models.given_up.wait()
        # A failed model's requests have their errors, and need only a moment to send them.
        others = any(model.engine for model in self._server.models)
        await self._server.requests.drain(self._drain_timeout if others else 1)
        _exit(1)


def fail(message: str) -> NoReturn:
    """Exit with one line, before there are logs."""
    print(f"error: {message}", file=sys.stderr)
    _exit(1)


def _exit(status: int) -> NoReturn:
    # An orderly exit would wait for a download, or crash beside a step that is still in C++.
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError):
            stream.flush()
    os._exit(status)


async def _exit_at_next(signals: AsyncIterator[int]) -> None:
    _exit(128 + await anext(signals))


def _listen(host: str, port: int) -> socket.socket:
    host = host.strip("[]")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        both = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=both
        )
    except (OSError, TypeError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise SettingsError(
            f"cannot listen on {host} port {port}: {reason}; choose another with --host or --port"
        ) from error


def _listening_addresses() -> list[tuple[str, int]]:
    """ASGI does not say where the server was bound, and the Host check depends on it."""
    sockets = psutil.Process().net_connections("tcp")
    return [s.laddr for s in sockets if s.laddr and s.status == psutil.CONN_LISTEN]


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit, yet refuses a large one.
    wanted = max(soft, 10240) if hard == resource.RLIM_INFINITY else hard
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
