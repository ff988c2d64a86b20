"""Gets a repository's files from the Hugging Face cache, or else from the Hub."""

import glob
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import errors as hub_errors

from tercet_engine.types.errors import CancelCheck, LoadError, one_line

logger = logging.getLogger(__name__)

T = TypeVar("T")

ADAPTER_CONFIG = "adapter_config.json"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")
# Files that a model may lack, and that change its replies if it has them.
_DECISIVE = (
    *("generation_config.json", "hf_quant_config.json", "*processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "additional_chat_templates/tool_use.jinja"),
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
    "*_Normalize/config.json",
)
_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", *VOCABULARIES)
_SMALL_FILES_IN_FOLDERS = ("*_Normalize/config.json", "additional_chat_templates/*.jinja")
_POLL_SECONDS = 0.1
_LISTING_SECONDS = 10


class UnreachableError(LoadError):
    """The Hub cannot be asked for a repository's files."""


class Repository:
    """One commit of a model or an adapter, with its configs and tokenizer on disk.

    Another program may have cached only some of them, and a missing template or generation config
    would change replies in silence. So the cache is held against the commit's list of files, which
    is cached too: a whole model needs no call to the Hub. `files` is that list.
    """

    def __init__(
        self,
        name: str,
        revision: str | None,
        check_cancelled: CancelCheck,
        *,
        config_only: bool = False,
        config_name: str = "config.json",
    ) -> None:
        self._name = name
        self._check_cancelled = check_cancelled
        with _in_plain_words(name):
            config = huggingface_hub.try_to_load_from_cache(name, config_name, revision=revision)
            if isinstance(config, str) and _is_usable(cached := Path(config), config_only):
                self.folder, self.files = cached.parent, self._files_of(cached.parent)
            else:
                self.files = _list_files(name, revision, check_cancelled)
                small = [*filter(_is_small, self.files)]
                self.folder = _download(name, revision, small, check_cancelled)
        for file in filter(_is_small, self.files):
            if any(fnmatch(file, each) for each in _DECISIVE):
                self.fetch(file)

    def fetch(self, file: str) -> None:
        """With a progress bar. A file that the repository lacks is left missing."""
        if (self.folder / file).is_file():
            return
        call = partial(huggingface_hub.hf_hub_download, self._name, file, revision=self.folder.name)
        with _in_plain_words(self._name, file), suppress(hub_errors.RemoteEntryNotFoundError):
            _in_thread(call, self._check_cancelled)

    def _files_of(self, cached: Path) -> list[str]:
        name, commit = self._name, cached.name
        if not (files := cached_listing(name, commit)):
            with suppress(Exception):  # offline, refused, or a cache that cannot be written
                # This downloads nothing, and caches the list.
                _download(name, commit, ["config.json"], self._check_cancelled, _LISTING_SECONDS)
                files = cached_listing(name, commit)
        if not files:
            logger.warning("the Hub cannot be asked whether the cached copy of %s is whole", name)
        return files or files_in(cached)


def cached_listing(name: str, revision: str | None) -> list[str]:
    """All of a repository's files, if their list is cached. The files themselves may not be."""
    with suppress(OSError, ValueError, hub_errors.CachedRepoTreeNotFoundError):
        return [file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=revision)]
    return []


def cached_folder(name: str, revision: str | None) -> Path | None:
    """The folder with those of a repository's files that are cached."""
    with suppress(OSError, ValueError):
        snapshot = partial(huggingface_hub.snapshot_download, name, revision=revision)
        return Path(snapshot(local_files_only=True, allow_patterns=[]))
    return None


def fetch_chosen(
    name: str,
    revision: str | None,
    choose: Callable[[list[str]], list[str]],
    check_cancelled: CancelCheck,
) -> list[Path]:
    """The files that `choose` picks from all of them. If they are cached, the Hub is not asked."""
    if folder := cached_folder(name, revision):
        with suppress(LoadError):
            chosen = choose(cached_listing(name, revision) or files_in(folder))
            if all((folder / file).is_file() for file in chosen):
                return [folder / file for file in chosen]
    chosen = choose(_list_files(name, revision, check_cancelled))
    with _in_plain_words(name):
        folder = _download(name, revision, [*map(glob.escape, chosen)], check_cancelled)
    return [folder / file for file in chosen]


@contextmanager
def updating(name: str, revision: str | None) -> Iterator[str | None]:
    """Gives the newest commit. The cache takes it for `revision` only if the block succeeds.

    If the Hub cannot be reached and the repository is cached, it gives the `revision` itself.
    """
    try:
        with _in_plain_words(name, otherwise=UnreachableError):
            commit = huggingface_hub.model_info(name, revision=revision).sha
    except UnreachableError:
        if not cached_folder(name, revision):
            raise
        logger.warning("the Hub cannot be asked for a newer commit of %s", name)
        commit = revision
    yield commit
    if commit != revision:
        # Another quantization that has not changed stays usable, by a link from the new commit.
        folders = filter(None, (cached_folder(name, each) for each in (revision, commit)))
        cached = [glob.escape(file) for folder in folders for file in files_in(folder)]
        download = partial(huggingface_hub.snapshot_download, name)
        with _in_plain_words(name):
            files: Any = download(revision=commit, allow_patterns=cached, dry_run=True)
            kept = [glob.escape(file.filename) for file in files if file.is_cached]
            download(revision=revision, allow_patterns=kept)


def files_in(folder: Path) -> list[str]:
    paths = *folder.glob("*"), *folder.glob("*/*")
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _list_files(name: str, revision: str | None, check_cancelled: CancelCheck) -> list[str]:
    with _in_plain_words(name, otherwise=UnreachableError):
        listing = partial(huggingface_hub.list_repo_files, name, revision=revision)
        return _in_thread(listing, check_cancelled)


def _download(
    name: str, revision: str | None, globs: list[str], check: CancelCheck, seconds: float = math.inf
) -> Path:
    call = partial(huggingface_hub.snapshot_download, name, revision=revision, allow_patterns=globs)
    return Path(_in_thread(call, check, seconds))


def _is_usable(config: Path, config_only: bool) -> bool:
    """If not, the revision is looked up again, as the Hub may have a newer commit."""
    files = files_in(config.parent)
    has_weights = any(file.endswith((".safetensors", ".bin")) for file in files)
    has_tokens = config.name == ADAPTER_CONFIG or any(name in files for name in VOCABULARIES)
    return (has_weights or config_only) and has_tokens


def _is_small(file: str) -> bool:
    patterns = _SMALL_FILES_IN_FOLDERS if "/" in file else _SMALL_FILES
    return any(fnmatch(file, pattern) for pattern in patterns)


def _in_thread(call: Callable[[], T], check_cancelled: CancelCheck, seconds: float = math.inf) -> T:
    """A download cannot be interrupted, but takes no memory, so a cancel abandons it."""
    future, deadline = Future[T](), time.monotonic() + seconds

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not wait([future], _POLL_SECONDS).done and time.monotonic() < deadline:
        check_cancelled()
    return future.result(timeout=0)


@contextmanager
def _in_plain_words(
    model: str, file: str = "it", otherwise: type[LoadError] = LoadError
) -> Iterator[None]:
    try:
        yield
    except LoadError:
        raise
    except hub_errors.GatedRepoError as error:
        raise LoadError(
            f"{model} is gated: ask for access at https://huggingface.co/{model}, "
            "then set HF_TOKEN or run `hf auth login`"
        ) from error
    except hub_errors.HFValidationError as error:
        raise LoadError(f"{model} is neither a folder nor a Hugging Face model id") from error
    except hub_errors.RevisionNotFoundError as error:
        raise LoadError(f"{model} has no branch, tag or commit that --revision names") from error
    except hub_errors.RepositoryNotFoundError as error:
        raise LoadError(
            f"{model} is neither a folder nor a model on Hugging Face; "
            "check the spelling, or set HF_TOKEN if it is private"
        ) from error
    except Exception as error:  # the network, the disk, or a refusal
        raise otherwise(
            f"{model} is not a folder, and downloading {file} failed: {one_line(error)}"
        ) from error
