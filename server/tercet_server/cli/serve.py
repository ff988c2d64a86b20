"""Puts the server together, and runs it as a process: its port, signals and exit status."""

import atexit
import logging
import resource
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import hypercorn.trio
import psutil
import structlog
import trio
from hypercorn.config import Config
from hypercorn.typing import ASGIReceiveCallable, ASGISendCallable, Scope

from tercet_server.application import Application
from tercet_server.cli.downloads import runnable_downloads
from tercet_server.cli.garbage_collection import import_and_freeze, return_memory_after_bursts
from tercet_server.cli.process import exit_now, fail, fill_standard_streams
from tercet_server.cli.settings import Settings, misspelt_variables, read_settings
from tercet_server.http.access import AccessControl, KeyRing, is_loopback
from tercet_server.http.body import BodyBudget
from tercet_server.http.connection import install_connections
from tercet_server.models.manager import ModelManager
from tercet_server.models.served import ServedModel
from tercet_server.models.settings import SettingsError
from tercet_server.requests.images import ImageFetcher
from tercet_server.requests.scope import ServerState
from tercet_server.requests.stats import RecordSpan
from tercet_server.requests.store import ResponseStore
from tercet_server.telemetry.logs import QueuedStandardError, configure_logging
from tercet_server.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from tercet_server.telemetry.tracing import Tracer

logger = structlog.get_logger(__name__)

_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 20  # longer than the SDKs keep an idle connection
_SPARE_DESCRIPTORS = 128  # for weights, caches, workers and the grammar compiler
_SPAN_FLUSH_SECONDS = 2
_UPLOADS_AT_ONCE = 4  # of the largest size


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
        fill_standard_streams()
        if not trio.lowlevel.in_trio_task():
            fail("Tercet runs on Trio: use -k trio")
        try:
            self._process = _Process(read_settings(), _listening_addresses())
        except SettingsError as error:
            fail(str(error))
        async with trio.open_nursery() as nursery:
            await nursery.start(self._process.run)
            await self._process.application(scope, receive, send)
            exit_now(0)


def create_application(
    settings: Settings,
    *,
    exposed: bool,
    dropped_logs: Callable[[], int] = lambda: 0,
    record_span: RecordSpan | None = None,
) -> Application:
    """Its models load once `application.server.models` runs."""
    keys = KeyRing(settings.keys, settings.admin_key)
    models = ModelManager(
        settings=settings,
        drain_timeout=settings.drain_timeout,
        can_reload=keys.has_admin,
        request_bytes=settings.max_inflight_bytes + settings.store_bytes,
    )
    for source, its_settings in settings.served_models():
        models.add(ServedModel(source, its_settings))
    for name, info in runnable_downloads(settings) if settings.all else ():
        if model := models.offered(name, info):
            models.add(model)
    if not [*models]:
        raise SettingsError("no downloaded model can be run; `tercet pull MODEL` gets one")
    server = ServerState(
        models=models,
        keys=keys,
        metrics=Metrics([model.id for model in models], models.statistics, dropped_logs),
        record_span=record_span,
        store=ResponseStore(settings.store_bytes, settings.store_seconds),
        images=ImageFetcher(settings.allow_image_urls, settings.max_body_bytes),
        bodies=BodyBudget(settings.max_inflight_bytes),
        max_body_bytes=settings.max_body_bytes,
        uploads=BodyBudget(_UPLOADS_AT_ONCE * settings.max_upload_bytes, "--max-upload-bytes"),
        max_upload_bytes=settings.max_upload_bytes,
        stall_timeout=settings.stall_timeout,
        request_timeout=settings.request_timeout,
    )
    hosts = [settings.host, *settings.allow_host]
    access = AccessControl(keys, settings.allow_origin, hosts, exposed=exposed)
    return Application(server, access)


class _Process:
    def __init__(self, given: Settings, addresses: Sequence[tuple[str, int]]) -> None:
        sys.stderr = stderr = QueuedStandardError()
        atexit.register(stderr.drain)
        configure_logging()
        self._settings = settings = _within_descriptor_limit(given)
        self._tracer = _open_tracer(settings.otlp_traces_endpoint)
        exposed = not all(is_loopback(host) for host, _ in addresses)
        self.application = create_application(
            settings,
            exposed=exposed,
            dropped_logs=lambda: stderr.dropped,
            record_span=self._tracer.record if self._tracer else None,
        )
        self._server, self._drain_timeout = self.application.server, settings.drain_timeout
        install_connections(
            settings.stall_timeout, settings.drain_timeout, settings.max_connections
        )
        urls = [f"http://{f'[{host}]' if ':' in host else host}:{port}" for host, port in addresses]
        sources = ", ".join(model.source for model in self._server.models)
        logger.info("loading", model=sources, url=", ".join(urls))
        if exposed and not settings.keys:
            logger.warning("anyone who can reach this address can use the server: set --api-key")
        for variable, meant in misspelt_variables():
            problem = f"{variable} is not a setting; did you mean {meant}?"
            if meant in ("TERCET_API_KEY", "TERCET_CONFIG") and not settings.keys:
                raise SettingsError(problem)  # or the slip would open the server to all
            logger.warning(problem)

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Hold the models until a signal or a failure, then drain, and exit the process."""
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async with trio.open_nursery() as nursery:
                await nursery.start(self._reread_keys)
                await nursery.start(self._import_libraries)
                nursery.start_soon(self._server.models.run)
                nursery.start_soon(self._exit_when_given_up)
                nursery.start_soon(return_memory_after_bursts, self._server)
                task_status.started()
                await anext(signals)
                nursery.start_soon(_exit_at_next, signals)
                logger.info("draining; a second signal exits at once", seconds=self._drain_timeout)
                await self._server.drain(self._drain_timeout)
                await self._server.models.flush()
                if self._tracer:
                    with trio.move_on_after(_SPAN_FLUSH_SECONDS):
                        await trio.to_thread.run_sync(self._tracer.flush, abandon_on_cancel=True)
                exit_now(0)

    async def _import_libraries(self, task_status: trio.TaskStatus[None]) -> None:
        async with self._server.models.load_lock:  # no model loads until the imports are frozen
            task_status.started()
            await import_and_freeze(self._settings)

    async def _reread_keys(self, task_status: trio.TaskStatus[None]) -> None:
        """At each SIGHUP. It is caught without --config too, or it would kill the process."""
        with trio.open_signal_receiver(signal.SIGHUP) as signals:
            task_status.started()
            async for _ in signals:
                if not self._settings.config:
                    logger.warning("ignored SIGHUP, as there is no --config; SIGTERM shuts down")
                    continue
                try:
                    read = self._settings.read_again
                    settings = await trio.to_thread.run_sync(read, abandon_on_cancel=True)
                except Exception as error:
                    logger.error(f"the keys stay as they were: {error}")
                    continue
                self._server.keys.replace(settings.keys, settings.admin_key)
                logger.info("reread the keys", names=[*filter(None, settings.keys)])

    async def _exit_when_given_up(self) -> None:
        await self._server.models.given_up.wait()
        # A failed model's requests have their errors, and need only a moment to send them.
        others = any(model.engine for model in self._server.models)
        await self._server.drain(self._drain_timeout if others else 1)
        exit_now(1)


def _open_tracer(endpoint: str | None) -> "Tracer | None":
    if endpoint is None:
        return None
    try:
        from tercet_server.telemetry.tracing import Tracer
    except ImportError:
        raise SettingsError("--otlp-traces-endpoint needs Tercet's `otel` extra") from None
    return Tracer(endpoint)


async def _exit_at_next(signals: AsyncIterator[int]) -> None:
    exit_now(128 + await anext(signals))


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


def _within_descriptor_limit(settings: Settings) -> Settings:
    """Raise that limit as far as it goes, and lower the settings that would pass it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit, yet refuses a large one.
    wanted = max(soft, 10240) if hard == resource.RLIM_INFINITY else hard
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        soft = wanted
    if (room := max(soft - _SPARE_DESCRIPTORS, soft // 4)) >= settings.max_connections:
        return settings
    # Or one client's queue could take every connection, and the others would not be heard.
    lowered = {"max_connections": room, "max_waiting": min(settings.max_waiting, room // 2)}
    if lowered["max_waiting"] < settings.max_waiting:
        logger.warning(f"there are only {soft} file descriptors (ulimit -Hn)", **lowered)
    return settings.model_copy(update=lowered)
