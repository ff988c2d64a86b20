"""OpenAI's batch files: a request on each line of the input, and a result on each of the output."""

import fcntl
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO, NamedTuple
from urllib.parse import urlsplit

from tercet_server.api.common.parsing import load_object
from tercet_server.api.common.rendering import Json, encode_event
from tercet_server.http.errors import ApiError, invalid
from tercet_server.models.settings import SettingsError

_ROUTES = "chat/completions", "completions", "responses", "messages", "embeddings", "rerank"
_ID_PREFIX = "batch_req_"
_RESULT_FIELDS = itemgetter("custom_id", "response", "error")


class Line(NamedTuple):
    number: int
    custom_id: str | int | None
    path: str = ""
    body: bytes = b""
    error: ApiError | None = None
    """Why it cannot be sent."""


def read_requests(path: Path) -> Iterator[Line]:
    seen: dict[str | int, int] = {}
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            if not text.decode("utf-8-sig", "replace").strip():
                continue
            custom_id = None
            try:
                request = load_object(text)
                given = request.get("custom_id")
                if not isinstance(given, str | int) or isinstance(given, bool) or given == "":
                    raise invalid("custom_id must be a string", "custom_id")
                if (first := seen.setdefault(custom_id := given, number)) != number:
                    raise invalid(f"custom_id is already that of line {first}", "custom_id")
                yield Line(number, custom_id, *_path_and_body(request))
            except ApiError as error:
                yield Line(number, custom_id, error=error.with_traceback(None))


def _path_and_body(request: Json) -> tuple[str, bytes]:
    if str(request.get("method") or "POST").strip().upper() != "POST":
        raise invalid("method must be POST", "method")
    try:
        route = urlsplit(str(request.get("url")).strip()).path.strip("/").removeprefix("v1/")
    except ValueError:
        route = ""
    if route not in _ROUTES:
        raise invalid(f"url must be one of {', '.join(f'/v1/{r}' for r in _ROUTES)}", "url")
    if not isinstance(body := request.get("body"), dict):
        raise invalid("body must be an object", "body")
    body.pop("stream", None)
    return f"/v1/{route}", json.dumps(body, ensure_ascii=False).encode()


class Results:
    """The output file. An earlier run's successes stay in it, and its failures are run again."""

    def __init__(self, path: Path) -> None:
        self.done: set[str | int] = set()
        self.failed = 0
        self._file = _open_alone(path)
        if path.is_file():
            path = path.resolve()  # /dev/stdout would go on naming the file that is replaced
            with self._file:
                self._keep_successes(path)
            self._file = _open_alone(path)

    def add(self, line: Line, status: int, request_id: str, body: Json) -> None:
        response = {"status_code": status, "request_id": request_id, "body": body}
        self._write(line, response, None if status == 200 else body["error"])

    def refuse(self, line: Line, error: ApiError) -> None:
        self._write(line, None, error.body["error"])

    def close(self) -> None:
        self._file.close()

    def _write(self, line: Line, response: Json | None, error: Json | None) -> None:
        self.failed += error is not None
        result = {
            "id": _ID_PREFIX + secrets.token_hex(12),
            "custom_id": line.custom_id,
            "response": response,
            "error": error and {**error, "line": line.number},
        }
        self._file.write(f"{encode_event(result)}\n".encode())
        self._file.flush()  # so that a kill loses only what was running

    def _keep_successes(self, path: Path) -> None:
        kept, before = [], path.read_text("utf-8-sig")
        for number, text in enumerate(before.split("\n"), 1):
            try:
                custom_id, response, error = _RESULT_FIELDS(json.loads(text))
                if not error and response["status_code"] == 200:
                    self.done.add(custom_id)
                    kept.append(f"{text}\n")
            except (ValueError, LookupError, TypeError):
                # A kill may have cut one of our own lines short. Anything else is not ours to lose.
                opening = f'{{"id":"{_ID_PREFIX}'
                if not opening.startswith(text.strip()[: len(opening)]):
                    problem = f"{path} exists, and its line {number} is not a batch's result"
                    raise SettingsError(f"{problem}; choose another --output") from None
        if "".join(kept) == before:
            return
        with (new := path.with_name(f".{path.name}.new")).open("w", encoding="utf-8") as file:
            shutil.copymode(path, new)
            file.writelines(kept)
            file.flush()
            os.fsync(file.fileno())
        new.replace(path)


def _open_alone(path: Path) -> BinaryIO:
    """A second run would replace the file, and the first one's later results would be lost."""
    file = path.open("ab")
    try:
        if path.is_file():
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise SettingsError(f"another batch is writing to {path}") from None
    return file
