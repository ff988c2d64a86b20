"""Finds a model's files: in a folder, in the Hugging Face cache, or on the Hub."""

import json
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from tercet_engine.types.errors import CancelCheck, LoadError, one_line

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model", "vocab.txt")
_POLL_SECONDS = 0.1
_SAMPLES = 256
_MODULES = "modules.json"
_NORMALIZE_CONFIG = "*_Normalize/config.json"  # optional, so it is never fetched on demand
_GENERATOR = re.compile(
    r"(CausalLM|LMHeadModel|ConditionalGeneration|ChatModel|GenerationDecoder)$"
)
_DRAFT_HEAD = re.compile(r"Eagle|EAGLE|Medusa|Draft|DFlash|Speculator|Assistant|MTP|NextN")


class Checkpoint:
    """A model's configs and tokenizer, on disk. Its weights are fetched only when asked for.

    A model that is whole in the cache is used as it is, with no call to the Hub.
    """

    def __init__(
        self, model: str, check_cancelled: CancelCheck = lambda: None, *, config_only: bool = False
    ) -> None:
        self.check_cancelled = check_cancelled
        self._config_only = config_only
        self._repository: str | None = None
        self.folder = Path(model).expanduser()
        if not self.folder.is_dir():
            if self.folder.exists():
                raise LoadError(f"{model} is a file; name the model's folder")
            self._repository = model
            with _hub_errors(model):
                fetch = partial(self._get_configs, model)
                self.folder = self._find_in_cache(model) or _download(fetch, check_cancelled)
        if not (self.folder / "config.json").is_file():
            raise LoadError(f"{model} has no config.json, so it is not a transformers checkpoint")
        self.has_tokenizer = _has_vocabulary(self.folder)
        if not (self.has_tokenizer or config_only):
            raise LoadError(f"{model} has no tokenizer.json")
        self.config = self.read("config.json")
        if not config_only:
            self._check_quantization()
        self.generation_config = self.read("generation_config.json")
        self.embeds = (self.folder / _MODULES).is_file()
        """Whether it is a sentence-transformers checkpoint."""

    def read(self, name: str, kind: type = dict) -> Any:
        """A JSON file. A missing one reads as empty, unless it is in a subfolder."""
        return read_json(self.fetch(name) if "/" in name else self.folder / name, kind)

    def fetch(self, name: str) -> Path:
        """Download a file if need be, with a progress bar."""
        path = self.folder / name
        reason = "; only safetensors weights are loaded" * name.endswith(".safetensors")
        missing = f"{self._repository or self.folder} has no {name}{reason}"
        if (repo := self._repository) is not None and not path.is_file():
            fetch = partial(huggingface_hub.hf_hub_download, repo, name, revision=self.folder.name)
            with _hub_errors(repo):
                try:
                    _download(fetch, self.check_cancelled)
                except hub_errors.RemoteEntryNotFoundError as error:
                    raise LoadError(missing) from error
        if not path.is_file():
            raise LoadError(missing)
        return path

    def weight_files(self) -> list[Path]:
        return [self.fetch(name) for name in _weight_names(self.folder)]

    def fingerprint(self) -> bytes:
        """A hash of samples of the weights: quick, and the same on every machine."""
        digest = blake2b()
        for path in [] if self._config_only else self.weight_files():
            with path.open("rb") as file:
                for place in range(_SAMPLES):
                    file.seek(path.stat().st_size * place // _SAMPLES)
                    digest.update(file.read(4096))
        return digest.digest()

    def _check_quantization(self) -> None:
        """Refuse the formats that state no `quant_method`, and so would pass for unquantized."""
        stated = self.config.get("quantization_config")
        stated = stated if isinstance(stated, dict) else {}
        modelopt = stated or self.read("hf_quant_config.json")
        nested = modelopt.get("quantization")
        algorithm = (nested if isinstance(nested, dict) else modelopt).get("quant_algo")
        if algorithm or str(stated.get("quant_method")).startswith("modelopt"):
            source = "config.json" if stated else "hf_quant_config.json"
            raise LoadError(
                f"{source} says that the weights are quantized by ModelOpt "
                f"({algorithm or 'modelopt'}), which is not supported"
            )
        if "config_groups" in str(self.config.get("compression_config")):
            raise LoadError("weights that are quantized by a compression_config are not supported")

    def _get_configs(self, repository: str) -> str:
        listed = huggingface_hub.list_repo_files(repository)
        names = [name for name in listed if "/" not in name or fnmatch(name, _NORMALIZE_CONFIG)]
        if not (_WEIGHTS in names or _INDEX in names or self._config_only):
            raise LoadError(f"{repository} has no {_WEIGHTS}; only safetensors weights are loaded")
        small = [name for name in names if any(fnmatch(name, kind) for kind in _SMALL_FILES)]
        return huggingface_hub.snapshot_download(repository, allow_patterns=small)

    def _find_in_cache(self, repository: str) -> Path | None:
        config = huggingface_hub.try_to_load_from_cache(repository, "config.json")
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        # Another library may have fetched an embedding model's transformer, and nothing else.
        if not (generates(read_json(folder / "config.json")) or (folder / _MODULES).is_file()):
            return None
        has_weights = all((folder / name).is_file() for name in _weight_names(folder))
        return folder if (has_weights or self._config_only) and _has_vocabulary(folder) else None


def generates(settings: Mapping[str, Any]) -> bool:
    """Whether a config's `architectures` names a language model, or nothing at all."""
    stated = settings.get("architectures")
    names = map(str, stated if isinstance(stated, list) else [stated])
    return not stated or any(_GENERATOR.search(n) and not _DRAFT_HEAD.search(n) for n in names)


def find_file(source: str, name: str, check_cancelled: CancelCheck) -> Path:
    """One file of a folder, or of a repository on the Hub."""
    if (folder := Path(source).expanduser()).is_dir():
        if not (folder / name).is_file():
            raise LoadError(f"{source} has no {name}")
        return folder / name
    with _hub_errors(source):
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(source, name), str):
            return Path(cached)
        return _download(partial(huggingface_hub.hf_hub_download, source, name), check_cancelled)


def _download(call: Callable[[], Any], check_cancelled: CancelCheck) -> Path:
    """A download cannot be interrupted, but takes no memory, so a cancel abandons it."""
    future = Future[Path]()

    def run() -> None:
        try:
            future.set_result(Path(call()))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not wait([future], _POLL_SECONDS).done:
        check_cancelled()
    return future.result()


def _has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARIES)


def _weight_names(folder: Path) -> list[str]:
    if (folder / _WEIGHTS).is_file():
        return [_WEIGHTS]
    return sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values())) or [_WEIGHTS]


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


def _decode_float(content: dict[str, Any]) -> Any:
    """JSON has no infinity or NaN, so transformers writes `{"__float__": "Infinity"}`."""
    is_float = len(content) == 1 and content.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(content["__float__"]) if is_float else content


@contextmanager
def _hub_errors(model: str) -> Iterator[None]:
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
    except hub_errors.RepositoryNotFoundError as error:
        raise LoadError(
            f"{model} is neither a folder nor a model on Hugging Face; "
            "check the spelling, or set HF_TOKEN if it is private"
        ) from error
    except Exception as error:  # the network, the disk, or a refusal
        raise LoadError(
            f"{model} is not a folder, and downloading it failed: {one_line(error)}"
        ) from error
