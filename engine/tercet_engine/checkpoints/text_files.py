"""Reads a checkpoint's JSON and other text, which an editor may have given a byte-order mark."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

_TEXTS = "*.json", "*.jinja", "merges.txt", "vocab.txt", "additional_chat_templates/*.jinja"


def read_text(path: Path) -> str:
    return path.read_text(_encoding(path))


@contextmanager
def in_plain_utf8(folder: Path) -> Iterator[Path]:
    """The folder's files for transformers, which reads only UTF-8 with no byte-order mark."""
    texts = (path for pattern in _TEXTS for path in folder.glob(pattern) if path.is_file())
    if not (marked := [path for path in texts if _encoding(path) != "utf-8"]):
        yield folder
        return
    with TemporaryDirectory() as copy:
        for path in filter(Path.is_file, [*folder.glob("*"), *folder.glob("*/*")]):
            (twin := copy / path.relative_to(folder)).parent.mkdir(exist_ok=True)
            if path in marked:
                twin.write_text(read_text(path), "utf-8")
            else:
                twin.symlink_to(path.absolute())
        yield Path(copy)


def _encoding(path: Path) -> str:
    """The one that `json.loads` would take the file's bytes for."""
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))
