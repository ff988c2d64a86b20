"""The models on this machine, in huggingface_hub's cache and Ollama's store. All of it blocks."""

import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import huggingface_hub

from tercet_engine.checkpoints import hub
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.checkpoints.gguf.selection import tagged_models
from tercet_engine.checkpoints.ollama import store as ollama
from tercet_engine.checkpoints.sources import is_local, open_checkpoint
from tercet_engine.types.errors import CancelCheck, LoadError, as_load_error
from tercet_engine.types.info import ModelInfo
from tercet_engine.types.options import CommonOptions, EngineOptions

if TYPE_CHECKING:
    from huggingface_hub import CachedFileInfo, CachedRepoInfo, HFCacheInfo

_HOSTS = "hf.co/", "huggingface.co/"  # as Ollama names a model on the Hub
_ACCOMPANIES_GGUF = re.compile(r"\.(gguf|json|jinja|md|txt)$|(^|/)[^/.]*$|(^|/)\.", re.IGNORECASE)
_SHOWN = {"allow_pickle", "max_context", "defaults"}  # the options that change a `ModelInfo`
_NOT_MAIN = "only another revision than main is downloaded; pull it again, or give --revision"


@dataclass(frozen=True, kw_only=True)
class Download:
    name: str
    """As `open_engine` takes it."""
    source: str
    """The same model, by a name that needs no network."""
    files: Sequence[Path]
    size: int
    delete_files: Callable[[], None] | None
    """None for Ollama's, whose store is never written."""
    problem: str | None = None
    """Why it cannot be run, if the cache shows that."""

    def inspect(self, options: CommonOptions) -> ModelInfo:
        """Raises a `LoadError` that says why it cannot be run. It reads no weights."""
        if self.problem:
            raise LoadError(self.problem)
        try:
            return inspect_model(self.source, options.model_dump(include=_SHOWN), whole=True)
        except LoadError as error:
            folder, name = self.source.partition(":")[0], self.name.partition(":")[0]
            raise LoadError(str(error).replace(folder, name)) from error

    def prepared_files(self, options: CommonOptions) -> list[Path]:
        """Its entries in our own disk cache."""
        from tercet_engine.disk_cache.cache_folder import model_entries  # it imports numpy
        from tercet_engine.disk_cache.cache_keys import owner

        return model_entries(options, [owner(self.name), *map(owner, self.files)])

    def remove(self, options: CommonOptions) -> None:
        for path in self.prepared_files(options):
            path.unlink(missing_ok=True)
        if self.delete_files:
            self.delete_files()


def list_downloads() -> list[Download]:
    """Each GGUF model of a repository is one, and so is the rest of that repository."""
    found = [*_in_ollama()]
    with suppress(huggingface_hub.CacheNotFound):
        found += _damaged(cache := _scan())
        for repository in cache.repos:
            if repository.repo_type == "model" and repository.revisions:
                found += _in_repository(repository)
    return sorted(found, key=lambda each: each.name.lower())


def find_downloads(name: str) -> list[Download]:
    """The one with this name, or all of a repository's. Raises a `LoadError` if there is none."""
    downloads, given = list_downloads(), name.strip().rstrip("/").lower()
    for wanted in given, f"{given}:latest", _on_the_hub(given).removesuffix(":latest"):
        if found := [each for each in downloads if wanted in _names_of(each)]:
            return found
    raise LoadError(f"{name} has not been downloaded; `tercet list` shows what has")


def inspect_model(
    model: str,
    keywords: dict[str, object],
    check: CancelCheck = lambda: None,
    *,
    whole: bool = False,
) -> ModelInfo:
    """It may download configs and GGUF files. With `whole`, the weights must be there too."""
    from tercet_engine.assembly import read_model  # it imports torch

    options = EngineOptions.model_validate(keywords | {"cache_bytes": 0, "kv_disk_bytes": 0})
    with as_load_error(f"{model} cannot be read"):
        info = read_model(model, options, check).info()
        if whole and not info.file_bytes:
            open_checkpoint(model, options, check).weight_files()  # it says what is missing
        return info


def pull_model(
    name: str, options: CommonOptions, check: CancelCheck = lambda: None
) -> tuple[str, ModelInfo]:
    """Download a model, or update it. One that cannot be run is refused before its safetensors."""
    model = _on_the_hub(name.strip())
    if is_local(model):
        raise LoadError(f"{name} is on this machine already; `tercet serve {name}` serves it")
    model = model.removesuffix(":latest")
    if "/" not in (repository := model.partition(":")[0]) and ":" in model:
        raise ollama.not_found(model)
    with hub.updating(repository, options.revision) as commit:
        keywords = options.model_dump(include={"mmproj", *_SHOWN}) | {"revision": commit}
        inspect_model(model, keywords, check)
        checkpoint = open_checkpoint(model, EngineOptions.model_validate(keywords), check)
        if isinstance(checkpoint, Checkpoint):
            checkpoint.fetch_all()
    return model, inspect_model(model, keywords, check)


def _scan() -> "HFCacheInfo":
    return huggingface_hub.scan_cache_dir(huggingface_hub.constants.HF_HUB_CACHE)


def _on_the_hub(name: str) -> str:
    return name.partition("/")[2] if name.startswith(_HOSTS) else name


def _names_of(download: Download) -> list[str]:
    name = download.name.lower()
    return [name, name.partition(":")[0]] if download.delete_files else [name]


def _in_ollama() -> Iterator[Download]:
    for name, manifest in ollama.manifests():
        files = []
        with suppress(LoadError):  # `inspect` reports it
            files = [*filter(None, ollama.read_model(name, manifest)[:2])]
        size = sum(file.stat().st_size for file in files)
        yield Download(name=name, source=name, files=files, size=size, delete_files=None)


def _in_repository(repository: "CachedRepoInfo") -> Iterator[Download]:
    name, newest = repository.repo_id, max(repository.revisions, key=lambda r: r.last_modified)
    main = repository.refs.get("main", newest)
    by_name: dict[str, list[CachedFileInfo]] = {}
    for revision in repository.revisions:
        for file in revision.files:
            relative = file.file_path.relative_to(revision.snapshot_path).as_posix()
            by_name.setdefault(relative, []).append(file)
    groups = {
        f":{tag}": [file for split in splits for file in by_name.pop(split, ())]
        for tag, splits in tagged_models([*by_name]).items()
    }
    rest = [file for files in by_name.values() for file in files]
    if not groups or not all(map(_ACCOMPANIES_GGUF.search, by_name)):
        groups[""] = rest
    elif len(groups) == 1:
        next(iter(groups.values())).extend(rest)
    for tag, files in groups.items():
        paths = [file.file_path for file in files]
        is_in_main = not tag or paths[0].name in {file.file_name for file in main.files}
        yield Download(
            name=name + tag,
            source=f"{main.snapshot_path}{tag}",
            files=paths,
            size=sum({file.blob_path: file.size_on_disk for file in files}.values()),
            delete_files=partial(_delete, repository.repo_path, files),
            problem=None if is_in_main and "main" in repository.refs else _NOT_MAIN,
        )


def _damaged(cache: "HFCacheInfo") -> Iterator[Download]:
    """The scan leaves out a repository that has lost a file."""
    root = Path(huggingface_hub.constants.HF_HUB_CACHE).expanduser().resolve()
    for folder in {*root.glob("models--*")} - {each.repo_path for each in cache.repos}:
        name = folder.name.removeprefix("models--").replace("--", "/")
        if files := [*folder.glob("blobs/*")] or [*folder.glob("snapshots/*/*")]:
            yield Download(
                name=name,
                source=name,
                files=files,
                size=sum(file.lstat().st_size for file in files),
                delete_files=partial(shutil.rmtree, folder),
                problem="its folder in the cache is damaged; `tercet rm` it, and pull it again",
            )


def _delete(folder: Path, files: Sequence["CachedFileInfo"]) -> None:
    """The whole repository goes with its last model."""
    cache, paths = _scan(), {file.file_path for file in files}
    for repository in (each for each in cache.repos if each.repo_path == folder):
        if any(each.files and paths.isdisjoint(each.files) for each in _in_repository(repository)):
            cache.delete_files(*files).execute()
        else:
            alone = replace(cache, repos=frozenset([repository]))  # a fork has the same commits
            alone.delete_revisions(*(each.commit_hash for each in repository.revisions)).execute()
    if left := next(filter(Path.exists, paths), None):  # huggingface_hub only logs a failure
        raise LoadError(f"{left} could not be removed; check its folder's permissions")
