"""A multipart form that may be too large for memory. It is kept in unnamed temporary files."""

from collections.abc import Callable
from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO, Any

from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.formparser import MultiPartParser
from werkzeug.http import parse_options_header

from tercet_server.http.body import Body
from tercet_server.http.errors import ApiError, invalid

_MAX_FIELD_BYTES, _MAX_PARTS = 2**20, 64


class Upload(Body):
    flag = "max_upload_bytes"

    def __init__(self, max_bytes: int, stall_timeout: float, claim: Callable[[int], None]) -> None:
        super().__init__(max_bytes, stall_timeout, claim)
        self._size = 0
        self._files: list[IO[bytes]] = []
        self._whole = self._new_file()

    def __len__(self) -> int:
        return self._size

    def form(self, content_type: str) -> dict[str, Any]:
        """Its texts and open files. A name that ends with `[]` has a list. This blocks."""
        kind, options = parse_options_header(content_type)
        if kind.lower() != "multipart/form-data" or not options.get("boundary"):
            raise invalid("the body must be multipart/form-data, with the audio as its `file`")
        parser = MultiPartParser(self._new_file, _MAX_FIELD_BYTES, max_form_parts=_MAX_PARTS)
        try:
            self._whole.seek(0)
            texts, files = parser.parse(self._whole, options["boundary"].encode(), None)
        except RequestEntityTooLarge:
            raise invalid("the form has too many fields, or a text of over 1 MiB") from None
        except ValueError as error:
            raise invalid(f"the form is not valid multipart: {error}") from None
        finally:
            self._whole.close()
        if twice := [name for name, each in files.lists() if len(each) > 1]:
            raise invalid(f"{twice[0]:.40}: send one file in each request", "file")
        lists = {name[:-2]: values for name, values in texts.lists() if name.endswith("[]")}
        given = {name: text for name, text in texts.items() if text and not name.endswith("[]")}
        return given | lists | {name: file.stream for name, file in files.items()}

    def close(self) -> None:
        for file in self._files:
            with suppress(OSError):  # what a full disk left unwritten
                file.close()

    def _append(self, data: bytes) -> None:
        try:
            self._size += self._whole.write(data)
        except OSError as error:
            raise ApiError(
                503, "upload_failed", f"the upload cannot be stored: {error.strerror}"
            ) from None

    def _new_file(self, *_: object, **__: object) -> IO[bytes]:
        self._files.append(file := TemporaryFile())  # noqa: SIM115 (`close` closes it)
        return file
