"""OpenAI's batch files: a request on each line of the input, and a result on each of the output."""

import fcntl
import hashlib
import io
import json
import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from itertools import count
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO, NamedTuple
from urllib.parse import urlsplit

from tercet_engine import replace_surrogates
from tercet_server.api.common.rendering import Json, encode_event
from tercet_server.api.dialects import all_routes
from tercet_server.http.body import load_object
from tercet_server.http.errors import ApiError, invalid
from tercet_server.models.settings import SettingsError

_PATHS = sorted(route.path for route in all_routes() if route.in_batches)
_ID_PREFIX = "batch_req_"
_RESULT_FIELDS = itemgetter("id", "custom_id", "response", "error")


class Line(NamedTuple):
    number: int
    custom_id: str | int | None
    path: str = ""
    body: bytes = b""
    model: str | None = None
    error: ApiError | None = None
    """Why it cannot be sent."""

    def result_id(self, model_hash: str) -> str:
        """The `id` of its result: a hash of the request and the model, for a later run to check."""
        about = json.dumps([self.custom_id, self.path, model_hash]).encode()
        return _ID_PREFIX + hashlib.sha256(about + self.body).hexdigest()[:32]


def read_requests(path: Path) -> Iterator[Line]:
    seen: dict[str | int, int] = {}
    with path.open("rb") as file:
        # Bytes that do not decode are kept as surrogates, so that only their line fails.
        texts = io.TextIOWrapper(file, json.detect_encoding(file.peek()), "surrogateescape")
        for number, line in enumerate(texts, 1):
            if not (text := line.removeprefix("\ufeff").strip()):
                continue
            custom_id = None
            try:
                if text.startswith("["):
                    raise invalid("a batch file has one JSON object on each line, not an array")
                request = load_object(text)
                given = request.get("custom_id")
                if not isinstance(given, str | int) or isinstance(given, bool) or given == "":
                    raise invalid("custom_id must be a string", "custom_id")
                if (first := seen.setdefault(custom_id := given, number)) != number:
                    raise invalid(f"custom_id is already that of line {first}", "custom_id")
                if replace_surrogates(text) != text:
                    raise invalid("the line is not UTF-8; save the file as UTF-8")
                yield Line(number, custom_id, *_read_request(request))
            except ApiError as error:
                yield Line(number, custom_id, error=error.with_traceback(None))


def _read_request(request: Json) -> tuple[str, bytes, str | None]:
    """Its path, its body and the model that it names."""
    if str(request.get("method") or "POST").strip().upper() != "POST":
        raise invalid("method must be POST", "method")
    try:
        route = urlsplit(str(request.get("url")).strip()).path.strip("/").removeprefix("v1/")
    except ValueError:
        route = ""
    if (path := f"/v1/{route}") not in _PATHS:
        raise invalid(f"url must be one of {', '.join(_PATHS)}", "url")
    if not isinstance(body := request.get("body"), dict):
        raise invalid("body must be an object", "body")
    body.pop("stream", None)
    # Only the top level is sorted: the order of a schema's properties changes the reply.
    text, model = json.dumps(dict(sorted(body.items())), ensure_ascii=False), body.get("model")
    return path, text.encode(), model if isinstance(model, str) else None


class Results:
    """The output file, which is locked until `close`. Nothing in it changes before `start`."""

    def __init__(self, path: Path) -> None:
        self.failed = 0
        self._path = path.resolve()  # /dev/stdout would go on naming a file that is replaced
        with ExitStack() as on_error:
            self._file = on_error.enter_context(_open_alone(path))
            self.earlier = {result_id for result_id, _ in self._successes()}
            """The ids of an earlier run's successes."""
            on_error.pop_all()

    def start(self, wanted: Collection[str]) -> Path | None:
        """Keep only the successes that have these ids, once each.

        If there are others, the file as it was gets another name, which is returned.
        """
        if not self._path.is_file():
            return None
        kept = {key: text for key, text in self._successes() if key in wanted}
        if b"".join(kept.values()) == self._path.read_bytes():
            return None
        names = (self._path.with_name(f"{self._path.name}.{number}") for number in count(1))
        has_others = len(kept) < len(self.earlier)
        backup = next(name for name in names if not name.exists()) if has_others else None
        new = self._path.with_name(f".{self._path.name}.new")
        with ExitStack() as on_error:
            on_error.callback(new.unlink, missing_ok=True)
            file = on_error.enter_context(_open_alone(new))
            file.truncate(0)
            shutil.copymode(self._path, new)
            file.writelines(kept.values())
            file.flush()
            os.fsync(file.fileno())
            if backup:
                self._path.rename(backup)
            new.replace(self._path)
            on_error.pop_all()
        self._file.close()
        self._file = file
        return backup

    def add(self, line: Line, result_id: str, status: int, request_id: str, body: Json) -> None:
        response = {"status_code": status, "request_id": request_id, "body": body}
        self._write(line, result_id, response, None if status == 200 else body["error"])

    def refuse(self, line: Line, error: ApiError) -> None:
        self._write(line, _ID_PREFIX + secrets.token_hex(16), None, error.body["error"])

    def close(self) -> None:
        self._file.close()

    def _write(self, line: Line, result_id: str, response: Json | None, error: Json | None) -> None:
        self.failed += error is not None
        result = {
            "id": result_id,
            "custom_id": line.custom_id,
            "response": response,
            "error": error and {**error, "line": line.number},
        }
        self._file.write(f"{encode_event(result)}\n".encode())
        self._file.flush()  # so that a kill loses only what was running

    def _successes(self) -> Iterator[tuple[str, bytes]]:
        """Each one's id and line. Raises `SettingsError` if the file has anything but results."""
        if not self._path.is_file():
            return
        with self._path.open("rb") as file:
            for number, text in enumerate(file, 1):
                try:
                    result_id, _, response, error = _RESULT_FIELDS(json.loads(text))
                    if not error and response["status_code"] == 200:
                        yield str(result_id), text.removesuffix(b"\n") + b"\n"
                except (ValueError, LookupError, TypeError):
                    # A kill or a full disk may have cut one of our own lines short. Anything else
                    # is not ours to lose.
                    opening = f'{{"id":"{_ID_PREFIX}'.encode()
                    if not opening.startswith(text.strip()[: len(opening)]):
                        problem = f"exists, and its line {number} is not a batch's result"
                        advice = "choose another --output"
                        raise SettingsError(f"{self._path} {problem}; {advice}") from None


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
