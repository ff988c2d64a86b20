"""Hashes of all that a cached result depends on, so that a stale one is never found."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from tercet_engine.checkpoints.sources import fingerprint

_LIBRARIES = "torch", "transformers", "tokenizers", "gguf", "pillow", "triton"


def digest(*parts: object) -> str:
    """They must have a `repr` that shows their whole value."""
    return blake2b(repr(parts).encode(), digest_size=20).hexdigest()


def owner(source: str | Path) -> str:
    """What the names of a model's entries begin with, so that they can be removed with it.

    It is of a weight file, or of the model's name without its tag.
    """
    return digest(str(source.resolve()) if isinstance(source, Path) else source.split(":")[0])[:16]


def of_files(files: Iterable[Path]) -> str:
    """Hashing gigabytes would take too long. Any write moves the change time, which no program
    can set. Samples of the contents are for file systems that keep no such time."""
    stats = {path.resolve(): path.stat() for path in files}
    times = [(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items()]
    return digest(times, fingerprint([*stats]))


@cache
def of_code() -> str:
    """A version number would miss a checkout that has been edited or rebuilt."""
    from tercet_kernels import interface  # it imports torch

    code, versions = blake2b(), []
    folders = Path(__file__).parents[1], Path(interface.__file__).parent
    files = sorted(path for folder in folders for path in folder.rglob("*.py"))
    if native := find_spec("tercet_kernels.cpu._native"):
        files.append(Path(str(native.origin)))
    for path in files:
        code.update(path.read_bytes())
    for library in _LIBRARIES:
        with suppress(ModuleNotFoundError):
            versions.append(version(library))
    return digest(code.digest(), versions)
