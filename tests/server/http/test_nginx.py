"""Behind a real nginx, with the configuration in `examples/`."""

import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from tests.helpers import until
from tests.server.harness import chat, endless
from tests.support.client import open_request
from tests.support.transports import CHAT, TRANSPORTS, ending, pending

NGINX = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
pytestmark = pytest.mark.skipif(not NGINX, reason="nginx is not installed")


@pytest.fixture
async def proxy(server, tmp_path):
    """The port of an nginx in front of `server`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    site = (Path(__file__).parents[3] / "examples/nginx.conf").read_text()
    site = site.replace(":8000", f":{server.port}").replace("8080", f"127.0.0.1:{port}")
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    folders = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (tmp_path / "nginx.conf").write_text(
        "daemon off; master_process off; pid pid; events {}\n"
        f"http {{ access_log off; {folders}\n{site} }}"
    )
    command = [NGINX, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]
    with subprocess.Popen(command) as nginx:  # noqa: ASYNC220
        try:
            await until((tmp_path / "pid").exists)  # it is written once the port is open
            yield port
        finally:
            nginx.kill()


async def test_a_stream_is_not_buffered(proxy, steps):
    with steps.held():
        async with open_request(proxy, CHAT, endless(stream=True)) as response:
            steps.allow()
            assert (await anext(response))["choices"][0]["delta"]["role"] == "assistant"
            assert len(steps.plans) <= 2


async def test_every_transport_passes_and_a_hang_up_still_cancels(proxy, server):
    for transport in TRANSPORTS:
        assert await ending(proxy, transport, chat()) == await ending(
            server.port, transport, chat()
        )
        await until(lambda: not server.live_requests)
        before = server.statistics.generated_tokens
        async with pending(proxy, transport, endless()):
            await until(lambda: server.statistics.blocks_held)
        await until(lambda: not (server.live_requests or server.statistics.blocks_held))
        assert server.statistics.generated_tokens - before < 10_000  # of some 32,000
