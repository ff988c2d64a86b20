"""Finds a model's files: in a folder, in the Hugging Face cache, or on the Hub."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tercet_engine.checkpoints.gguf.selection import has_only_gguf
from tercet_engine.checkpoints.hub import ADAPTER_CONFIG, VOCABULARIES, Repository, files_in
from tercet_engine.checkpoints.text_files import config_files, read_json
from tercet_engine.types.errors import CancelCheck, LoadError, as_load_error
from tercet_engine.types.options import EngineOptions

if TYPE_CHECKING:
    from tercet_engine.checkpoints.weights.safetensors import Weights

_SAFETENSORS, _PICKLE = "model.safetensors", "pytorch_model.bin"
_MODELOPT_FP8 = {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"}
_MODELOPT_FP4 = {"NVFP4", "W4A16_NVFP4"}
_GENERATOR = re.compile(
    r"(CausalLM|LMHeadModel|ConditionalGeneration|ChatModel|GenerationDecoder)$"
)
_DRAFT_HEAD = re.compile(r"Eagle|EAGLE|Medusa|Draft|DFlash|Speculator|Assistant|MTP|NextN")
_SHARD = r"-\d+-of-\d+"
# Before generation_config.json, config.json had these. It often lists their defaults, as here.
_LEGACY_GENERATION = {
    **dict.fromkeys(["temperature", "top_p", "typical_p", "repetition_penalty", "num_beams"], 1),
    **dict.fromkeys(["min_length", "no_repeat_ngram_size"], 0),
    **dict.fromkeys(["suppress_tokens", "begin_suppress_tokens", "bad_words_ids"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "min_p"]),
    "exponential_decay_length_penalty": None,
    "top_k": 50,
}


class OnlyGgufError(LoadError):
    pass


class Checkpoint:
    """A model's configs and tokenizer, on disk. Its weights are fetched only when asked for."""

    format = "safetensors"
    first_messages: Sequence[Mapping[str, str]] = ()
    """What begins each chat. Only Ollama's models have any."""

    def __init__(
        self,
        model: str,
        options: EngineOptions | None = None,
        check_cancelled: CancelCheck = lambda: None,
    ) -> None:
        options = options or EngineOptions.model_construct()
        revision, config_only = options.revision, options.random_weights
        self.check_cancelled = check_cancelled
        self._name, self._allow_pickle = model, options.allow_pickle
        self._repository: Repository | None = None
        self.folder = Path(model).expanduser()
        if not self.folder.exists():
            self._repository = Repository(model, revision, check_cancelled, config_only=config_only)
            self.folder = self._repository.folder
        elif revision:
            raise LoadError(f"--revision is for a model on the Hub, and {model} is a folder")
        self._files = self._repository.files if self._repository else files_in(self.folder)
        if has_only_gguf(self._files):
            raise OnlyGgufError(f"{model} has only GGUF files")
        has_adapter = ADAPTER_CONFIG in self._files
        if has_adapter and not any(map(self._has_weights, (_SAFETENSORS, _PICKLE))):
            raise LoadError(
                f"{model} is a PEFT adapter, with no weights of a model; "
                f"serve its base model, with --lora NAME={model}"
            )
        if not (self.folder / "config.json").is_file():
            raise LoadError(f"{model} has no config.json, so it is not a transformers checkpoint")
        self.has_tokenizer = any((self.folder / name).is_file() for name in VOCABULARIES)
        if not (self.has_tokenizer or config_only):
            raise LoadError(f"{model} has no tokenizer.json")
        self.config = self.read("config.json")
        if not config_only:
            self._restate_quantization()
        self.generation_config = self.read("generation_config.json") or self._legacy_generation()
        self.has_modules = (self.folder / "modules.json").is_file()
        """Whether it is a sentence-transformers checkpoint."""
        if has_adapter and not config_only:
            self._check_adapter_is_named((options.lora or {}).values())

    @property
    def precision(self) -> str:
        method = (self.config.get("quantization_config") or {}).get("quant_method")
        return str(method or self.config.get("dtype") or self.config.get("torch_dtype") or "")

    def read(self, name: str, kind: type = dict) -> Any:
        """A JSON file. A missing one reads as empty, unless it is in a subfolder."""
        return read_json(self._fetch(name) if "/" in name else self.folder / name, kind)

    def weight_files(self, subfolder: str = "") -> list[Path]:
        prefix = f"{subfolder}/" if subfolder else ""
        has_safetensors = self._has_weights(prefix + _SAFETENSORS)
        is_pickled = self._has_weights(prefix + _PICKLE) and not has_safetensors
        if is_pickled and not self._allow_pickle:
            raise LoadError(
                f"{self._name} has no {prefix}{_SAFETENSORS}, only {_PICKLE}, which is a pickle; "
                "--allow-pickle reads its tensors without running any code in it"
            )
        name = prefix + (_PICKLE if is_pickled else _SAFETENSORS)
        files = self._indexed(name, prefix) or [name]
        if name in self._files and not any(file in self._files for file in files):
            files = [name]  # transformers deletes old shards, and leaves their index
        self._check_saved_once(name, files)
        return [*map(self._fetch, files)]

    def fetch_all(self) -> None:
        """All that a load will read, so that it needs no network."""
        self.weight_files()
        for folder in filter(None, (each["path"] for each in self.read("modules.json", list))):
            if f"{folder}/config.json" in self._files:
                self._fetch(f"{folder}/config.json")
            if any(self._has_weights(f"{folder}/{name}") for name in (_SAFETENSORS, _PICKLE)):
                self.weight_files(folder)

    def config_files(self) -> list[Path]:
        return config_files(self.folder)

    def has_weights_on_disk(self) -> bool:
        files = [*self.folder.glob("model*.safetensors")]
        return len(files) >= max(len(_shards_in(self.folder / f"{_SAFETENSORS}.index.json")), 1)

    def weights(self, names: Mapping[str, str]) -> "Weights":
        """`names` is not needed, as the tensors have the family's own."""
        from tercet_engine.checkpoints.weights.safetensors import Weights  # it imports torch

        return Weights(self.weight_files(), self.check_cancelled)

    def module_weights(self, folder: str) -> "Weights":
        """Those of a sentence-transformers module."""
        from tercet_engine.checkpoints.weights.safetensors import Weights

        return Weights(self.weight_files(folder))

    def tokenizer(self) -> tuple[Path, Mapping[str, Any]]:
        """The arguments of `Tokenizer`."""
        return self.folder, {}

    def _indexed(self, name: str, prefix: str) -> list[str]:
        """The shards that this file's index lists, if it has one."""
        if (index := f"{name}.index.json") not in self._files:
            return []
        shards = _shards_in(self._fetch(index))
        # Or an index could name a pickle, and have it read without the flag.
        if not shards or any(Path(shard).suffix != Path(name).suffix for shard in shards):
            raise LoadError(f"{index} does not list {Path(name).suffix} files")
        return [prefix + shard for shard in sorted(shards)]

    def _check_saved_once(self, name: str, chosen: list[str]) -> None:
        """Nothing tells which is the newer, if one model was saved over another."""
        stem, _, suffix = name.rpartition(".")
        # The Hub keeps the shards of earlier uploads, and there a commit has the index to match.
        shard = "" if self._repository and chosen != [name] else _SHARD
        pattern = re.compile(rf"{re.escape(stem)}({shard})?\.{suffix}")
        others = sorted({*filter(pattern.fullmatch, self._files)}.difference(chosen))
        if others and any(file in self._files for file in chosen):
            listed = "" if chosen == [name] else f" (in {name}.index.json)"
            remedy = f"; {self._copy_without('OLD_FILES')}" if self._repository else ""
            raise LoadError(
                f"{self._name} has two sets of weights, {others[0]} and {chosen[0]}{listed}: "
                f"delete the old one{remedy}"
            )

    def _check_adapter_is_named(self, sources: Iterable[str | os.PathLike[str]]) -> None:
        """transformers would apply it, vLLM would not, and it may be merged in already."""
        folder = self.folder.resolve()
        if any(s == self._name or Path(s).expanduser().resolve() == folder for s in sources):
            return
        removal = f"move {ADAPTER_CONFIG} out of the folder"
        raise LoadError(
            f"{self._name} has a PEFT adapter beside its weights, which may already include it. "
            f"To apply it, add --lora NAME={self._name} and ask for the model NAME, or, for a "
            "model that takes no --lora, merge it with PEFT. To leave it out, "
            + (self._copy_without(ADAPTER_CONFIG) if self._repository else removal)
        )

    def _copy_without(self, files: str) -> str:
        return f"serve a copy: `hf download {self._name} --exclude {files} --local-dir FOLDER`"

    def _legacy_generation(self) -> dict[str, Any]:
        text = self.config.get("text_config")
        return {
            key: config[key]
            for config in (text if isinstance(text, dict) else {}, self.config)
            for key, default in _LEGACY_GENERATION.items()
            if config.get(key) not in (None, default)
        }

    def _restate_quantization(self) -> None:
        """Some formats state no `quant_method`, and so would pass for unquantized."""
        stated = self.config.get("quantization_config")
        stated = stated if isinstance(stated, dict) else {}
        modelopt = stated or self.read("hf_quant_config.json")
        nested = modelopt.get("quantization")
        settings = nested if isinstance(nested, dict) else modelopt
        algorithm = settings.get("quant_algo")
        ignore = {"ignore": settings.get("exclude_modules") or settings.get("ignore") or []}
        kinds = {str(algorithm).upper()}
        if kinds == {"MIXED_PRECISION"} and (layers := settings.get("quantized_layers")):
            with as_load_error("its quantized_layers are not valid"):
                kinds = {str(each["quant_algo"]).upper() for each in layers.values()}
            kinds.discard("UNQUANTIZED")
            algorithm = ", ".join(sorted(kinds - _MODELOPT_FP8 - _MODELOPT_FP4))
        if kinds <= _MODELOPT_FP8 | _MODELOPT_FP4:  # each module's tensors show which it is
            method = "fp8" if kinds <= _MODELOPT_FP8 else "modelopt"  # others store FP8 alike
            blocks = {"weight_block_size": [128, 128] if "FP8_PB_WO" in kinds else None}
            self.config["quantization_config"] = {"quant_method": method, **blocks, **ignore}
        elif algorithm or str(stated.get("quant_method")).startswith("modelopt"):
            source = "config.json" if stated else "hf_quant_config.json"
            raise LoadError(
                f"{source} says that the weights are quantized by ModelOpt "
                f"({algorithm or 'modelopt'}), which is not supported"
            )
        if "config_groups" in str(self.config.get("compression_config")):
            raise LoadError("weights that are quantized by a compression_config are not supported")

    def _has_weights(self, name: str) -> bool:
        return name in self._files or f"{name}.index.json" in self._files

    def _fetch(self, name: str) -> Path:
        if self._repository:
            self._repository.fetch(name)
        if not (self.folder / name).is_file():
            raise LoadError(f"{self._name} has no {name}")
        return self.folder / name


def generates(settings: Mapping[str, Any]) -> bool:
    """Whether a config's `architectures` names a language model, or nothing at all."""
    stated = settings.get("architectures")
    names = map(str, stated if isinstance(stated, list) else [stated])
    return not stated or any(_GENERATOR.search(n) and not _DRAFT_HEAD.search(n) for n in names)


def _shards_in(index: Path) -> set[str]:
    weight_map = read_json(index).get("weight_map")
    return {*map(str, weight_map.values())} if isinstance(weight_map, dict) else set()
