"""Reads a checkpoint's JSON and other text, which an editor may have given a byte-order mark."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tercet_engine.types.errors import LoadError, one_line

_TEXTS = "*.json", "*.jinja", "*_templates/*.jinja", "merges.txt", "vocab.txt"


def config_files(folder: Path) -> list[Path]:
    """A model's configs, chat templates and tokenizer."""
    found = (path for pattern in (*_TEXTS, "*.model") for path in folder.glob(pattern))
    return sorted(filter(Path.is_file, found))


def read_json(path: Path, kind: type = dict) -> Any:
    """The object or the list in a file, or an empty one if there is no such file."""
    try:
        content = json.loads(path.read_bytes(), object_hook=_decode_float)
    except FileNotFoundError:
        return kind()
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot read {path}: {one_line(error)}") from error
    if not isinstance(content, kind):
        wanted = "object" if kind is dict else "list"
        raise LoadError(f"cannot read {path}: it does not hold a JSON {wanted}")
    return content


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


def _decode_float(content: dict[str, Any]) -> Any:
    """JSON has no infinity or NaN, so transformers writes `{"__float__": "Infinity"}`."""
    is_float = len(content) == 1 and content.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(content["__float__"]) if is_float else content
