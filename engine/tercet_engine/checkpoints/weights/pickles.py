"""Reads PyTorch's `.bin` files, which are pickles, without running any code in them."""

import pickle
import zipfile
from pathlib import Path

import torch

from tercet_engine.types.errors import LoadError, one_line


class PickleFile:
    """It has the methods of a safetensors file that `Weights` calls."""

    def __init__(self, path: Path) -> None:
        try:
            # The format from before PyTorch 1.6 is no zip file, and cannot be mapped.
            stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError as error:  # its message advises running the code
            raise LoadError(
                f"cannot read {path}: it is damaged, or holds more than tensors"
            ) from error
        except Exception as error:
            raise LoadError(f"cannot read {path}: {one_line(error)}") from error
        if not (isinstance(stored, dict) and all(map(torch.is_tensor, stored.values()))):
            raise LoadError(f"cannot read {path}: it does not hold tensors by name")
        self._tensors: dict[str, torch.Tensor] = stored

    def keys(self) -> list[str]:
        return [*self._tensors]

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._tensors[name].detach()
