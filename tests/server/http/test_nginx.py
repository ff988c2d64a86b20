"""Behind a real nginx, with the configuration in `examples/`."""

import re
import shutil
import socket
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from tests.helpers import until
from tests.server.harness import bearer, chat, endless, post, serving
from tests.support.client import open_request
from tests.support.transports import CHAT, TRANSPORTS, ending, pending

NGINX = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
pytestmark = pytest.mark.skipif(not NGINX, reason="nginx is not installed")


@pytest.fixture
async def proxy(server, tmp_path):
    """The port of an nginx in front of `server`, and of one that is down."""
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        async with nginx_for(server.port, down.getsockname()[1], tmp_path) as port:
            yield port


@asynccontextmanager
async def nginx_for(first, second, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    site = (Path(__file__).parents[3] / "examples/nginx.conf").read_text()
    ports = {":8000": f":{first}", ":8001": f":{second}", " 8080": f" 127.0.0.1:{port}"}
    site = re.sub("|".join(ports), lambda found: ports[found[0]], site)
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


async def test_two_servers_keep_each_clients_responses_and_cover_for_each_other(
    tiny, server, tmp_path
):
    async def converse(key):
        body, headers = {"input": "a", "max_output_tokens": 2}, bearer(key)
        status, first = await post(port, body, "/v1/responses", headers)
        body["previous_response_id"] = first.get("id")
        second, reply = await post(port, body, "/v1/responses", headers)
        assert (status, second) == (200, 200), reply

    async with serving(tiny) as other, nginx_for(server.port, other.port, tmp_path) as port:
        for number in range(20):
            await converse(f"key {number}")
        assert server.statistics.steps > 0 < other.statistics.steps
        next(iter(other.manager)).engine = None  # as while it loads
        assert (await post(other.port, chat()))[0] == 503
        for number in range(20):
            await converse(f"key {number}")
