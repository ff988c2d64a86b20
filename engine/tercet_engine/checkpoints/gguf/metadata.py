"""A GGUF file's settings for its architecture, and a record of which ones have been read."""

from typing import Any

import numpy as np

from tercet_engine.checkpoints.gguf.blocks import to_floats
from tercet_engine.checkpoints.gguf.files import GgufFile
from tercet_engine.types.errors import LoadError

_REQUIRED = object()
_OTHER_MODALITIES = "vision", "mm", "audio"


class Metadata:
    """Keys are given without the architecture's name, which the file puts before them."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.architecture = str(file.metadata.get("general.architecture"))
        self._read: set[str] = set()
        in_layers = (each.shape for name, each in file.tensors.items() if name.startswith("blk."))
        self._largest = max((size for shape in in_layers for size in shape), default=0)

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        self._read.add(key := f"{self.architecture}.{key}")
        if (value := self.file.metadata.get(key, default)) is _REQUIRED:
            raise LoadError(f"the GGUF metadata lacks {key}")
        return value

    def positive(self, key: str, default: Any = _REQUIRED) -> Any:
        if not (value := self.get(key, default)) > 0:
            raise LoadError(f"the GGUF metadata has {key} = {value}, which must be positive")
        return value

    def sizes(self, key: str, default: Any = _REQUIRED) -> list[int]:
        """A dimension, which may be given for each layer. A damaged one could take all memory."""
        values = value if isinstance(value := self.get(key, default), list) else [value]
        if not values or not all(isinstance(n, int) and 0 <= n <= self._largest for n in values):
            raise LoadError(f"the GGUF metadata has {key} = {value}, which fits no tensor")
        return values

    def size(self, key: str, default: Any = _REQUIRED) -> int:
        if len(set(values := self.sizes(key, default))) > 1:
            raise LoadError(f"the GGUF metadata's {key} differs by layer, which is not supported")
        return values[0]

    def has_tensor(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.file.tensors)

    def vector(self, name: str) -> list[float] | None:
        """A tensor that is really a setting, such as RoPE's factors."""
        if (tensor := self.file.tensors.get(name)) is None:
            return None
        return to_floats(tensor.type, tensor.read(np.arange(1)))[0].tolist()

    def unread(self) -> list[str]:
        """Of the text model's own keys. Publishers add others under names of their own."""
        own = f"{self.architecture}."
        others = tuple(f"{own}{name}." for name in _OTHER_MODALITIES)
        keys = self.file.metadata.keys() - self._read
        return sorted(key for key in keys if key.startswith(own) and not key.startswith(others))
