"""A model in GGUF, which has its config, tokenizer and template in the file with its weights.

It answers as a `Checkpoint` would, with the files that transformers would have saved.
"""

import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from tercet_engine.checkpoints.generation_config import model_defaults
from tercet_engine.checkpoints.gguf import blocks
from tercet_engine.checkpoints.gguf.configs import DECODERS, restate_config
from tercet_engine.checkpoints.gguf.encoders import DENSE, is_encoder, restate_encoder
from tercet_engine.checkpoints.gguf.files import GgufFile, is_gguf, read_gguf
from tercet_engine.checkpoints.gguf.metadata import Metadata
from tercet_engine.checkpoints.gguf.ollama_layouts import split_ollama_file
from tercet_engine.checkpoints.gguf.projectors import MismatchError, restate_projector
from tercet_engine.checkpoints.gguf.selection import GgufSource
from tercet_engine.checkpoints.gguf.tokenizer import GgufVocabulary
from tercet_engine.checkpoints.gguf.views import View, views_of
from tercet_engine.checkpoints.gguf.weights import GgufWeights
from tercet_engine.checkpoints.ollama.store import Modelfile
from tercet_engine.checkpoints.ollama.templates import choose_template
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.types.errors import CancelCheck, LoadError, as_load_error

logger = logging.getLogger(__name__)

_SAMPLING_PREFIX = "general.sampling."
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    "penalty_last_n": "repeat_last_n",
}
# Settings of llama.cpp's samplers that count only beside another.
_DEPENDENT = "xtc_threshold", "mirostat_tau", "mirostat_eta"


class GgufCheckpoint:
    format, has_tokenizer = "gguf", True

    def __init__(self, source: GgufSource, check_cancelled: CancelCheck) -> None:
        self.check_cancelled, self._source = check_cancelled, source
        self._paths, self._tower = [*source.paths], dict[str, View]()
        self._invalid = f"{self._paths[0]} is not a valid model"
        file = read_gguf(self._paths)
        with as_load_error(self._invalid):
            self._file, own_projector = split_ollama_file(file)
            meta = Metadata(self._file)
            self._is_encoder = is_encoder(meta)
            if self._is_encoder:
                self._files = restate_encoder(meta)
            else:
                self._files = {"config.json": restate_config(meta, DECODERS)}
            self._body = self.config = self._files["config.json"]
            self._vocabulary = GgufVocabulary(self._file.metadata)
            self.generation_config = {"eos_token_id": self._vocabulary.end_tokens()}
            quantization = self._quantization()
            if not self._is_encoder:
                self.generation_config |= {**self._sampling(), **source.modelfile.generation_config}
                model_defaults(self.generation_config)  # so that an error names this file
        self.has_modules = "modules.json" in self._files
        self.first_messages = source.modelfile.messages
        if not self._is_encoder:
            self._add_projector(meta, own_projector)
            self.config["quantization_config"] = quantization

    @property
    def precision(self) -> str:
        """The type that most of its weights have."""
        sizes = Counter[str]()
        for tensor in self._file.tensors.values():
            sizes[tensor.type.name] += tensor.rows * tensor.shape[-1]
        return max(sizes, key=sizes.__getitem__, default="")

    def read(self, name: str, kind: type = dict) -> Any:
        return self._files.get(name) or kind()

    def tokenizer(self) -> tuple[tokenizers.Tokenizer, Mapping[str, Any]]:
        """It, and what `tokenizer_config.json` would have."""
        modelfile = Modelfile() if self._is_encoder else self._source.modelfile
        with as_load_error(f"the tokenizer in {self._paths[0]} is not valid"):
            settings = self._vocabulary.settings(lambda own: choose_template(own, modelfile))
            return self._vocabulary.tokenizer(), settings

    def weight_files(self) -> list[Path]:
        return [*self._paths]

    def config_files(self) -> list[Path]:
        return [*self._paths, *self._source.modelfile.files]

    def has_weights_on_disk(self) -> bool:
        return True  # its config is in the same files

    def weights(self, names: Mapping[str, str]) -> Weights:
        """`names` is the family's, for the parts of Llama's tensor names."""
        with as_load_error(self._invalid):
            views = {
                ".".join(names.get(part, part) for part in name.split(".")): view
                for name, view in views_of(self._file, self._body).items()
                if not DENSE.fullmatch(name)
            }
            weights = GgufWeights(views | self._tower, self.check_cancelled)
        return (
            weights.renamed(lambda name: name.removeprefix("model."))
            if self._is_encoder
            else weights
        )

    def module_weights(self, folder: str) -> Weights:
        """Those of a sentence-transformers module."""
        own = (each for name, each in self._file.tensors.items() if name.startswith(f"{folder}."))
        views = {f"linear.{each.name.rpartition('.')[2]}": View.whole(each) for each in own}
        return GgufWeights(views, self.check_cancelled)

    def _add_projector(self, meta: Metadata, own: GgufFile | None) -> None:
        """One that was only found may be another model's, and is then left out."""
        path, is_named = self._source.projector, self._source.names_projector
        try:
            if path and not is_gguf(path):  # such as a Git LFS pointer
                raise MismatchError("it is not a GGUF file")
            if not (file := read_gguf([path]) if path else None if is_named else own):
                return
            with as_load_error("it is not valid"):
                found = restate_projector(file, meta, self._body)
            if not self._vocabulary.reserve_placeholder(found.token, self._body["vocab_size"]):
                raise MismatchError(f"the model's tokenizer lacks {found.token}")
        except LoadError as error:
            problem = f"cannot use the vision projector in {path or self._paths[0]}: {error}"
            if is_named or not isinstance(error, MismatchError):
                raise LoadError(f"{problem}; `--mmproj none` serves text alone") from error
            logger.warning("this model will take no images: %s", problem)
            return
        self.config, self._tower = found.config, dict(found.views)
        self._files["preprocessor_config.json"] = found.processor
        self._paths += [path] if path else []

    def _quantization(self) -> dict[str, Any] | None:
        tensors = self._file.tensors.values()
        if any(t.type.name == "NVFP4" for t in tensors):  # its scales are in other tensors
            raise LoadError("NVFP4 is not supported as GGUF; use the model's safetensors")
        if all(tensor.type in blocks.FLOATS for tensor in tensors):
            return None
        count = sum(tensor.rows * tensor.shape[-1] for tensor in tensors)
        size = sum(blocks.bytes_in_memory(tensor) for tensor in tensors)
        return {"quant_method": "gguf", "bits": 8 * size / count}

    def _sampling(self) -> dict[str, Any]:
        """Under the names that `generation_config.json` has."""
        metadata = self._file.metadata
        stated = {
            key.removeprefix(_SAMPLING_PREFIX): value
            for key, value in metadata.items()
            if key.startswith(_SAMPLING_PREFIX)
        }
        unsupported = [k for k, on in stated.items() if on and k not in (*_SAMPLING, *_DEPENDENT)]
        if unsupported:
            key = _SAMPLING_PREFIX + unsupported[0]
            raise LoadError(
                f"{self._paths[0]} sets {key}, which is not supported; to sample without it, "
                f"copy the file with `gguf-new-metadata --remove-metadata {key}`"
            )
        # They are stored as float32, in which 0.95 would become 0.949999988.
        settings = {ours: round(stated[its], 6) for its, ours in _SAMPLING.items() if its in stated}
        if suppressed := metadata.get("tokenizer.ggml.suppress_tokens"):
            size = self.config["vocab_size"]  # llama.cpp skips the other ids too
            settings["suppress_tokens"] = [token for token in suppressed if 0 <= token < size]
        return settings
