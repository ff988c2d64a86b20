"""From a model's name to its checkpoint: a transformers one, GGUF files, or Ollama's."""

import logging
from contextlib import suppress
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from tercet_engine.checkpoints import hub
from tercet_engine.checkpoints.checkpoint import Checkpoint, OnlyGgufError
from tercet_engine.checkpoints.gguf.selection import (
    GgufSource,
    choose,
    has_only_gguf,
    projectors_for,
    splits_of,
)
from tercet_engine.checkpoints.ollama import store as ollama
from tercet_engine.types.errors import CancelCheck, LoadError
from tercet_engine.types.options import EngineOptions

if TYPE_CHECKING:
    from tercet_engine.checkpoints.gguf.checkpoint import GgufCheckpoint

logger = logging.getLogger(__name__)

AnyCheckpoint: TypeAlias = "Checkpoint | GgufCheckpoint"

_DEFAULT_QUANTIZATION = "Q4_K_M"  # on the Hub, as in llama.cpp
_NO_PROJECTOR = "none"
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
    if (source := _in_ollama(model, options)) is None:
        with suppress(OnlyGgufError):
            if not _names_gguf(model, options):
                return _transformers_checkpoint(model, options, check)
        source = _gguf_source(model, options, check)
    from tercet_engine.checkpoints.gguf.checkpoint import GgufCheckpoint

    return GgufCheckpoint(source, check)


def is_local(model: str) -> bool:
    """Whether it is a file or a folder, or is in Ollama's store."""
    return Path(absolute_name(model)).is_absolute() or bool(ollama.find_manifest(model))


def absolute_name(model: str) -> str:
    """The same model, for a worker with another working directory."""
    source, tag = _split_tag(model)
    if not (path := Path(source).expanduser()).exists():
        return model
    if tag and "/" not in source and ollama.find_manifest(model):  # it goes before such a folder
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


def _transformers_checkpoint(model: str, options: EngineOptions, check: CancelCheck) -> Checkpoint:
    checkpoint = Checkpoint(model, options, check)
    if options.mmproj:
        raise LoadError(f"--mmproj is for a model in GGUF, and {model} is not one")
    return checkpoint


def _names_gguf(model: str, options: EngineOptions) -> bool:
    source, tag = _split_tag(model)
    if (path := Path(source).expanduser()).exists():
        return bool(tag) or path.is_file()
    if source.lower().endswith(".gguf") and source.count("/") != 1:  # with one, it may be an id
        raise LoadError(f"there is no file {source}")
    # The cached list of a repository's files spares a call to the Hub.
    return bool(tag) or has_only_gguf(hub.cached_listing(source, options.revision))


def _in_ollama(model: str, options: EngineOptions) -> GgufSource | None:
    source, tag = _split_tag(model)
    if Path(source).expanduser().exists() and (not tag or "/" in source):
        return None
    if not (manifest := ollama.find_manifest(model)):
        is_ollamas = source.startswith(("hf.co/", "huggingface.co/")) or (tag and "/" not in source)
        if is_ollamas and not (Path(source).exists() or source.lower().endswith(".gguf")):
            raise ollama.not_found(model)
        return None
    if options.revision:
        raise LoadError(f"--revision is for a model on the Hub, and {model} is Ollama's")
    weights, projector, modelfile = ollama.read_model(model, manifest)
    if options.mmproj:
        projector = _named_projector(options.mmproj, weights.parent)
    return GgufSource([weights], projector, bool(options.mmproj), modelfile)


def _gguf_source(model: str, options: EngineOptions, check: CancelCheck) -> GgufSource:
    (source, tag), named = _split_tag(model), options.mmproj
    if not (path := Path(source).expanduser()).exists():
        return _on_the_hub(source, tag, options, check)
    if options.revision:
        raise LoadError(f"--revision is for a model on the Hub, and {source} is on this machine")
    if tag and not path.is_dir():
        raise LoadError(f"{source} is one file, so :{tag} has nothing to choose from")
    if path.is_dir():
        folder, files = path, hub.files_in(path)
        names = choose(source, files, tag)
    else:
        folder, names = path.parent, splits_of(path.name)
        files = [each.name for each in folder.glob("*")]
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise LoadError(f"the split {folder / missing[0]} is missing")
    found = None if named else _only_projector(names[0], files)
    projector = _named_projector(named, folder) if named else folder / found if found else None
    return GgufSource([folder / name for name in names], projector, bool(named))


def _on_the_hub(
    name: str, tag: str | None, options: EngineOptions, check: CancelCheck
) -> GgufSource:
    fetch, named = partial(hub.fetch_chosen, name, options.revision), options.mmproj
    paths = fetch(partial(choose, name, tag=tag, default=_DEFAULT_QUANTIZATION), check)
    if named and (named == _NO_PROJECTOR or Path(named).expanduser().exists()):
        return GgufSource(paths, _named_projector(named, Path()), names_projector=True)
    if named:
        return GgufSource(paths, fetch(partial(_exact_file, name, named), check)[0], True)
    folder = hub.cached_folder(name, options.revision) or paths[0].parent
    files = hub.cached_listing(name, options.revision) or hub.files_in(folder)
    if found := _only_projector(paths[0].relative_to(folder).as_posix(), files):
        try:
            return GgufSource(paths, fetch(lambda _: [found], check)[0])
        except hub.UnreachableError as error:
            logger.warning("this model will take no images: %s", error)
    return GgufSource(paths)


def _exact_file(repository: str, name: str, files: list[str]) -> list[str]:
    if name not in files:
        raise LoadError(f"--mmproj is {name}, which is neither a file nor in {repository}")
    return [name]


def _only_projector(model: str, files: list[str]) -> str | None:
    if len(found := projectors_for(model, files)) > 1:
        logger.warning("this model will take no images: choose --mmproj from %s", ", ".join(found))
    return found[0] if len(found) == 1 else None


def _named_projector(name: str, folder: Path) -> Path | None:
    """A path, or the name of a file beside the model."""
    if name == _NO_PROJECTOR:
        return None
    for path in Path(name).expanduser(), folder / name:
        if path.is_file():
            return path
    raise LoadError(f"--mmproj is {name}, and there is no such file")
