"""Hashes what a reply depends on besides its request: the model's files and its options."""

import hashlib
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.checkpoints.sources import open_checkpoint
from tercet_engine.checkpoints.text_files import config_files
from tercet_engine.types.errors import CancelCheck, LoadError
from tercet_engine.types.options import EngineOptions

# These change speed and memory, or at most the rounding, so a stopped batch may go on with others.
# Any other option counts, and so a new one does too.
_SAME_REPLIES = {
    *("threads", "overlap", "step_tokens", "max_running", "max_waiting", "step_timeout"),
    *("kv_cache_tokens", "cache_dir", "cache_bytes", "kv_disk_bytes", "speculate", "draft_model"),
    *("device", "tp", "isolate", "ray", "exact"),
    *(
        "revision",
        "allow_pickle",
        "lora",
        "mmproj",
    ),  # the files that these choose are hashed instead
}


def hash_model(
    source: str, served_name: str | None, keywords: dict[str, Any], check: CancelCheck
) -> dict[str | None, str]:
    """A hash for each adapter by its name, and for the model itself under None. This blocks.

    It is of the files' contents, so it is the same for a copy on another machine. `keywords` are
    those of `open_engine`.
    """
    options = EngineOptions(**keywords)
    adapters = options.lora or {}
    try:
        changed = options.model_dump(mode="json", exclude=_SAME_REPLIES, exclude_defaults=True)
        base = [served_name, changed, _checkpoint(source, options, check)]
        own = {name: _adapter(name, str(folder), check) for name, folder in adapters.items()}
    except (LoadError, OSError) as error:  # the load will report it
        base, own = [source, str(error)], {name: [] for name in adapters}

    def digest(adapter: list[str]) -> str:
        return hashlib.sha256(json.dumps([base, adapter], sort_keys=True).encode()).hexdigest()

    return {name: digest(own[name] if name else []) for name in (None, *own)}


def _checkpoint(source: str, options: EngineOptions, check: CancelCheck) -> list[str]:
    checkpoint = open_checkpoint(source, options, check)
    if not isinstance(checkpoint, Checkpoint):
        return _hash_files(checkpoint.config_files())
    if not Path(source).expanduser().exists():
        return [checkpoint.folder.name]  # its commit on the Hub
    weights = [] if options.random_weights else checkpoint.weight_files()
    return _hash_files([*weights, *config_files(checkpoint.folder), *_module_files(checkpoint)])


def _adapter(name: str, source: str, check: CancelCheck) -> list[str]:
    from tercet_engine.checkpoints.adapters import adapter_folder  # it imports torch

    folder = adapter_folder(name, source, check)
    if not Path(source).expanduser().exists():
        return [folder.name]
    return _hash_files([folder / "adapter_model.safetensors", *config_files(folder)])


def _module_files(checkpoint: Checkpoint) -> Iterator[Path]:
    """sentence-transformers keeps each module's config and weights in a subfolder."""
    for module in checkpoint.read("modules.json", list):
        if isinstance(module, dict) and module.get("path"):
            yield from sorted((checkpoint.folder / str(module["path"])).glob("*.*"))


def _hash_files(paths: list[Path]) -> list[str]:
    def hash_file(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as threads:
        return [*threads.map(hash_file, paths)]
