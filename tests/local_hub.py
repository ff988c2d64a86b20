"""A Hub on loopback, with one tiny model."""

import json
import threading
from contextlib import contextmanager
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

from tests.support.tiny_model import TEMPLATE

MODEL, COMMITS = "us/tiny", {"main": "a" * 40, "old": "b" * 40}


def template(branch):
    return branch + TEMPLATE


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(path := unquote(urlsplit(self.path).path))
        kind, revision, *name = path.partition(f"{MODEL}/")[2].split("/", 2) + [""] * 2
        commit = COMMITS.get(revision or "main", revision)
        files = self.server.commits.get(commit)
        status, code, body = 200, "", b""
        if self.server.is_down:
            status = 403
        elif files is None:
            status, code = 404, "RevisionNotFound"
        elif kind == "tree":
            entries = [
                {"type": "file", "path": file, "size": len(data), "oid": sha1(data).hexdigest()}
                for file, data in files.items()
            ]
            body = json.dumps(entries).encode()
        elif kind != "resolve":
            body = json.dumps({"id": MODEL, "sha": commit}).encode()
        elif (body := files.get(name[0], b"")) == b"":
            status, code = 404, "EntryNotFound"
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": commit, "ETag": sha1(body).hexdigest()}
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@contextmanager
def local_hub(tiny, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in tiny.iterdir()}
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.is_down = [], False
        server.commits = {
            commit: files | {"chat_template.jinja": template(branch).encode()}
            for branch, commit in COMMITS.items()
        }
        url = f"http://127.0.0.1:{server.server_port}"
        url_template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        api = huggingface_hub.HfApi(url, token=False)
        monkeypatch.setattr(huggingface_hub, "list_repo_files", api.list_repo_files)
        monkeypatch.setattr(huggingface_hub, "model_info", api.model_info)
        server.variables = {
            "HF_ENDPOINT": url,
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
