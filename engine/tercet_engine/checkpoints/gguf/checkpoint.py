"""A model in GGUF, which has its config, tokenizer and template in the file with its weights."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from tercet_engine.checkpoints.generation_config import model_defaults
from tercet_engine.checkpoints.gguf import blocks
from tercet_engine.checkpoints.gguf.configs import restate_config
from tercet_engine.checkpoints.gguf.files import read_gguf
from tercet_engine.checkpoints.gguf.metadata import Metadata
from tercet_engine.checkpoints.gguf.tokenizer import GgufVocabulary
from tercet_engine.checkpoints.gguf.views import views_of
from tercet_engine.checkpoints.gguf.weights import GgufWeights
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.types.errors import CancelCheck, LoadError, as_load_error

_SAMPLING_PREFIX = "general.sampling."
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# Settings of llama.cpp's samplers that count only beside another.
_DEPENDENT = "xtc_threshold", "mirostat_tau", "mirostat_eta", "penalty_last_n"
_REPACKING = 1.03  # the k-quants' 6-bit scales take a byte each in memory


class GgufCheckpoint:
    def __init__(self, paths: Sequence[Path], check_cancelled: CancelCheck) -> None:
        self.check_cancelled = check_cancelled
        self._paths, self._file = paths, read_gguf(paths)
        self._invalid = f"{paths[0]} is not a valid model"
        with as_load_error(self._invalid):
            self.config = restate_config(Metadata(self._file))
            self.config["quantization_config"] = self._quantization()
            self._vocabulary = GgufVocabulary(self._file.metadata)
            ends = {"eos_token_id": self._vocabulary.end_tokens()}
            self.generation_config = self._sampling() | ends
            model_defaults(self.generation_config)  # so that an error names this file

    def tokenizer(self) -> tuple[tokenizers.Tokenizer, Mapping[str, Any]]:
        """It, and what `tokenizer_config.json` would have."""
        with as_load_error(f"the tokenizer in {self._paths[0]} is not valid"):
            return self._vocabulary.tokenizer(), self._vocabulary.settings()

    def weight_files(self) -> list[Path]:
        return [*self._paths]

    def has_weights_on_disk(self) -> bool:
        return True  # its config is in the same files

    def weights(self, names: Mapping[str, str]) -> Weights:
        """`names` is the family's, for the parts of Llama's tensor names."""
        with as_load_error(self._invalid):
            weights = GgufWeights(views_of(self._file, self.config), self.check_cancelled)
        return weights.renamed(lambda name: ".".join(names.get(n, n) for n in name.split(".")))

    def _quantization(self) -> dict[str, Any] | None:
        tensors = self._file.tensors.values()
        if any(t.type.name == "NVFP4" for t in tensors):  # its scales are in other tensors
            raise LoadError("NVFP4 is not supported as GGUF; use the model's safetensors")
        if all(tensor.type in blocks.FLOATS for tensor in tensors):
            return None
        count = sum(tensor.rows * tensor.shape[-1] for tensor in tensors)
        size = sum(blocks.bytes_in_memory(tensor) for tensor in tensors)
        return {"quant_method": "gguf", "bits": 8 * _REPACKING * size / count}

    def _sampling(self) -> dict[str, Any]:
        """Under the names that `generation_config.json` has."""
        metadata = self._file.metadata
        stated = {
            key.removeprefix(_SAMPLING_PREFIX): value
            for key, value in metadata.items()
            if key.startswith(_SAMPLING_PREFIX)
        }
        if (window := stated.get("penalty_last_n", -1)) == 0:  # -1 is the whole context
            stated.pop("penalty_repeat", None)
        unsupported = [k for k, on in stated.items() if on and k not in (*_SAMPLING, *_DEPENDENT)]
        if window > 0 and stated.get("penalty_repeat", 1) != 1:
            unsupported.append("penalty_last_n")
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
