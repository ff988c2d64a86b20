"""The Ray driver: a process that places workers or a replica, and exits as soon as one ends.

Ray only places and watches them. Steps go over sockets of their own, as they do on one machine.
"""

import hmac
import importlib
import logging
import os
import secrets
import socket
import threading
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from tercet_engine.distributed import wire
from tercet_engine.distributed.children import exit_when_closed, inherit
from tercet_engine.types.errors import LoadError, one_line

_KEY_SECONDS = 5


class Actor:
    def listen(self, server_version: str) -> tuple[str, int, int, bytes]:
        import ray

        if (ours := version("tercet")) != server_version:
            raise LoadError(f"a node has Tercet {ours}, and the server {server_version}")
        host, self._key = ray.util.get_node_ip_address(), secrets.token_bytes(32)
        self._listener = wire.listen(host)
        return host, self._listener.getsockname()[1], os.getpid(), self._key

    def work(self, module: str) -> None:
        with self._listener:
            connections = self._accept(), self._accept()
        importlib.import_module(module).work(*connections)

    def _accept(self) -> socket.socket:
        """Nothing is unpickled from a peer that lacks the key."""
        while True:
            connection, _ = self._listener.accept()
            connection.settimeout(_KEY_SECONDS)
            with suppress(OSError):
                if hmac.compare_digest(wire.receive_exactly(connection, len(self._key)), self._key):
                    connection.settimeout(None)
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                    return connection
            connection.close()


def main(server: socket.socket) -> None:
    address, module, *resources = wire.receive(server)
    threading.Thread(target=exit_when_closed, args=[server], daemon=True).start()
    try:
        ray = _connect(address)
        actors = _place(ray, *resources)
        places = ray.get([actor.listen.remote(version("tercet")) for actor in actors])
    except Exception as error:
        problem = one_line(getattr(error, "cause", None) or error)
        server.sendall(wire.frame(LoadError(f"cannot use Ray at {address}: {problem}")))
    else:
        working = [actor.work.remote(module) for actor in actors]
        server.sendall(wire.frame(places))
        ray.wait(working)
    os._exit(0)


def _connect(address: str) -> Any:
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO="0")
    try:
        import ray
    except ImportError:
        raise LoadError("it is not installed; install Tercet with its `ray` extra") from None
    host, _, port = address.rpartition(":")
    if port.isdecimal() and "/" not in host:  # Ray itself would go on trying for many minutes
        socket.create_connection((host.strip("[]"), int(port)), _KEY_SECONDS).close()
    ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    return ray


def _place(
    ray: Any, size: int, ranks: int, device: str, threads: int | None, seconds: float
) -> list[Any]:
    """`size` actors, each with room for so many `ranks`."""
    if device not in ("auto", "cpu", "cuda"):
        raise LoadError("it chooses each worker's GPU, so --device must be auto, cpu or cuda")
    gpus = ranks * (device == "cuda" or (device == "auto" and "GPU" in ray.cluster_resources()))
    bundle = {"CPU": ranks * (threads or 1)} | ({"GPU": gpus} if gpus else {})
    # GPUs talk fastest within a machine, while CPUs need the memory bandwidth of several.
    group = ray.util.placement_group([bundle] * size, "PACK" if gpus else "SPREAD")
    if not group.wait(seconds):
        raise LoadError(f"in {seconds:g} s, it found no room for {size} workers with {bundle}")
    strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
    # At Ray's own low priority, a busy neighbour would starve a worker until it was taken for dead.
    environment = {"env_vars": {"RAY_worker_niceness": "0"}}
    actor = ray.remote(num_cpus=bundle["CPU"], num_gpus=gpus, runtime_env=environment)(Actor)
    return [actor.options(scheduling_strategy=strategy(group, i)).remote() for i in range(size)]


if __name__ == "__main__":
    main(*inherit())
