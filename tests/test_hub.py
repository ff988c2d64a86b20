"""Which real model the tests get, against a Hub on loopback that refuses what it is told to."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest

from tercet_engine import LoadError
from tests.hub import first_served


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(int(self.path.partition("/status/")[2][:3]))
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        api = huggingface_hub.HfApi(f"http://127.0.0.1:{server.server_port}", token=False)
        monkeypatch.setattr(huggingface_hub, "list_repo_files", api.list_repo_files)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield
        server.shutdown()


def test_the_next_model_stands_in_for_one_that_is_refused(tiny):
    assert first_served("status/404", str(tiny)) == str(tiny)


def test_with_every_model_refused_the_skip_names_them():
    with pytest.raises(pytest.skip.Exception, match="403 for status/403 and 404 for status/404"):
        first_served("status/403", "status/404")


@pytest.mark.parametrize("status", [400, 401])
def test_any_other_error_fails(tiny, status):
    with pytest.raises(LoadError):
        first_served(f"status/{status}", str(tiny))
