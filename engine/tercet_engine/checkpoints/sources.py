"""From a model's name to its checkpoint: a transformers one, or GGUF files."""

import logging
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from tercet_engine.checkpoints import hub
from tercet_engine.checkpoints.checkpoint import Checkpoint, OnlyGgufError
from tercet_engine.checkpoints.gguf.selection import choose, has_only_gguf, splits_of
from tercet_engine.types.errors import CancelCheck, LoadError
from tercet_engine.types.options import EngineOptions

if TYPE_CHECKING:
    from tercet_engine.checkpoints.gguf.checkpoint import GgufCheckpoint

logger = logging.getLogger(__name__)

AnyCheckpoint: TypeAlias = "Checkpoint | GgufCheckpoint"

_DEFAULT_QUANTIZATION = "Q4_K_M"  # on the Hub, as in llama.cpp
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def open_checkpoint(model: str, options: EngineOptions, check: CancelCheck) -> AnyCheckpoint:
    try:
        return _open(model, options, check)
    except hub.UnreachableError:
        # A name with a tag is no repository's, so it has no folder.
        folder = hub.cached_folder(model, options.revision)
        if not (folder and has_only_gguf(files := hub.files_in(folder))):
            raise
    first = choose(model, files, None, _DEFAULT_QUANTIZATION)[0]
    logger.warning("the Hub cannot be reached, so %s is its cached file %s", model, first)
    return _open(str(folder / first), options.model_copy(update={"revision": None}), check)


def _open(model: str, options: EngineOptions, check: CancelCheck) -> AnyCheckpoint:
    source, tag = _split_tag(model)
    path = Path(source).expanduser()
    # The cached list of a repository's files spares a call to the Hub.
    known_files = [] if path.exists() else hub.cached_listing(source, options.revision)
    if not (tag or path.is_file() or has_only_gguf(known_files)):
        may_be_hub_id = source.count("/") == 1
        if source.lower().endswith(".gguf") and not path.exists() and not may_be_hub_id:
            raise LoadError(f"there is no file {source}")
        try:
            return Checkpoint(model, options, check)
        except OnlyGgufError:
            pass
    from tercet_engine.checkpoints.gguf.checkpoint import GgufCheckpoint

    return GgufCheckpoint(_gguf_files(source, tag, options.revision, check), check)


def absolute_name(model: str) -> str:
    """The same model, for a worker with another working directory."""
    source, tag = _split_tag(model)
    if not (path := Path(source).expanduser()).exists():
        return model
    return f"{path.absolute()}:{tag}" if tag else str(path.absolute())


def fingerprint(files: list[Path]) -> bytes:
    """A hash of samples of the weights: quick, and the same on every machine."""
    digest = blake2b()
    for path in files:
        with path.open("rb") as file:
            size = path.stat().st_size
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()


def _split_tag(model: str) -> tuple[str, str | None]:
    source, _, tag = model.rpartition(":")
    is_tagged = source and tag and not tag.startswith("/") and not Path(model).expanduser().exists()
    return (source, tag) if is_tagged else (model, None)


def _gguf_files(
    source: str, tag: str | None, revision: str | None, check: CancelCheck
) -> list[Path]:
    if not (path := Path(source).expanduser()).exists():
        from_listing = partial(choose, source, tag=tag, default=_DEFAULT_QUANTIZATION)
        return hub.fetch_chosen(source, revision, from_listing, check)
    if revision:
        raise LoadError(f"--revision is for a model on the Hub, and {source} is on this machine")
    if path.is_dir():
        paths = [path / name for name in choose(source, hub.files_in(path), tag)]
    elif tag:
        raise LoadError(f"{source} is one file, so :{tag} has nothing to choose from")
    else:
        paths = [path.with_name(name) for name in splits_of(path.name)]
    if missing := [each for each in paths if not each.is_file()]:
        raise LoadError(f"the split {missing[0]} is missing")
    return paths
