"""Reads tensors by name from safetensors files, or from pickles."""

import json
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from pathlib import Path

import torch
from safetensors import safe_open

from tercet_engine.checkpoints.weights.zeros import Extent, check_no_zero_fill
from tercet_engine.types.errors import CancelCheck, LoadError, as_load_error
from tercet_kernels.interface import Weight
from tercet_kernels.quantized import rows_of

_MAPPED_BYTES = 8 * 2**20
# MiniCPM5's and LFM3's modules, which adapters and some fine-tunes call as transformers does.
_RENAMED = {"q_gate_proj": "q_proj", "g_proj": "gate_proj"}


class _SafetensorsFile:
    """Pages that have been read count as this process's memory for as long as they are mapped.

    So the file is mapped anew now and then, and the old mapping ends with its last tensor.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._map()
        check_no_zero_fill(path, self._extents())

    def __iter__(self) -> Iterator[str]:
        yield from self._file.keys()

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._file.get_tensor(name)
        return tensor

    def will_read(self, name: str) -> None:
        if name not in self._sizes and sum(self._sizes.values()) > _MAPPED_BYTES:
            self._map()
        self._sizes[name] = self[name].nbytes

    def _extents(self) -> Iterator[Extent]:
        """The library has checked the header, but does not give its offsets."""
        with self._path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            base = file.tell()
        for name in self:
            start, end = header[name]["data_offsets"]
            yield Extent(base + start, base + end, name, header[name]["shape"])

    def _map(self) -> None:
        self._file = safe_open(self._path, framework="pt")
        self._sizes: dict[str, int] = {}


def _read_pickle(path: Path) -> dict[str, torch.Tensor]:
    """One of PyTorch's `.bin` files, without running any code in it."""
    try:
        # The format from before PyTorch 1.6 is no zip file, and cannot be mapped.
        stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:  # its message advises running the code
        raise ValueError("it is damaged, or holds more than tensors") from error
    if not (isinstance(stored, dict) and all(map(torch.is_tensor, stored.values()))):
        raise ValueError("it does not hold tensors by name")
    return {name: tensor.detach() for name, tensor in stored.items()}


class Weights:
    config_name = "config.json"
    reads_by_row = False
    """Whether reading some of a matrix's rows costs only those rows."""

    def __init__(self, files: Iterable[Path], check_cancelled: CancelCheck = lambda: None) -> None:
        self._check_cancelled = check_cancelled
        # These two go by stored name, and renamed views share them.
        self._file_of: dict[str, _SafetensorsFile | dict[str, torch.Tensor]] = {}
        self._used: set[str] = set()
        paths: dict[str, Path] = {}
        for path in files:
            with as_load_error(f"cannot read {path}"):
                file = _read_pickle(path) if path.suffix == ".bin" else _SafetensorsFile(path)
            for name in file:
                if name in paths and not self._file_of[name][name].equal(file[name]):
                    raise LoadError(f"{paths[name]} and {path} have different values for {name}")
                self._file_of[name], paths[name] = file, path
        self._stored_names = {name: name for name in paths}

    def __contains__(self, name: str) -> bool:
        return name in self._stored_names

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored_names)

    def stored_name(self, name: str) -> str:
        return self._stored_names[name]

    def label(self, name: str) -> str:
        """What an error should call it."""
        return self.stored_name(name)

    def renamed(self, rename: Callable[[str], str]) -> "Weights":
        view = copy(self)
        view._stored_names = {rename(name): self.stored_name(name) for name in self}
        return view

    def unread(self) -> list[str]:
        return [name for name in self if self.stored_name(name) not in self._used]

    def ignore(self, prefix: str) -> None:
        """Count the tensors under this prefix as read."""
        self._used.update(self.stored_name(name) for name in self if name.startswith(prefix))

    def shape(self, name: str) -> tuple[int, ...] | None:
        return None if (tensor := self._peek(name)) is None else tuple(tensor.shape)

    def dtype(self, name: str) -> torch.dtype | None:
        return None if (tensor := self._peek(name)) is None else tensor.dtype

    def quantized_bits(self, name: str) -> float | None:
        """For each value in memory, if the file's own type for it is a quantized one."""
        return None

    def _peek(self, name: str) -> torch.Tensor | None:
        """It does not count as read."""
        stored = self._stored_names.get(name)
        return None if stored is None else self._file_of[stored][stored]

    def get(self, name: str) -> torch.Tensor:
        """A view of the mapped file, whatever its shape and type."""
        self._use(name)
        file = self._file_of[stored := self.stored_name(name)]
        if isinstance(file, _SafetensorsFile):
            file.will_read(stored)
        return file[stored]

    def _use(self, name: str) -> None:
        self._check_cancelled()
        if name not in self:
            raise LoadError(f"the weights lack the tensor {name}")
        self._used.add(self.stored_name(name))

    def _check_shape(self, name: str, stored: Sequence[int], shape: Sequence[int]) -> None:
        sizes = zip(shape, stored, strict=False)
        if len(stored) != len(shape) or any(wanted not in (-1, size) for wanted, size in sizes):
            raise LoadError(
                f"the tensor {self.label(name)} is {list(stored)}, "
                f"but {self.config_name} implies {list(shape)}"
            )

    def read(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """It must have this shape, in which -1 is any size, and `dtype` or else a float type."""
        self._check_shape(name, (tensor := self.get(name)).shape, shape)
        name = self.label(name)
        floats = tensor.is_floating_point() and tensor.itemsize >= 2
        if tensor.dtype != dtype if dtype else not floats:
            raise LoadError(f"the tensor {name} is {tensor.dtype}, and not {dtype or 'floats'}")
        return tensor

    def matrix(
        self, name: str, shape: tuple[int, int], rows: torch.Tensor | None
    ) -> tuple[Weight, torch.Tensor | None]:
        """These rows and, if the file has the inputs in another order, each column's input."""
        return rows_of(self.read(name, *shape), rows), None


def decoder_name(name: str) -> str:
    """One name for a tensor, whoever saved it, and with no vision tower beside its decoder."""
    for in_transformers, published in _RENAMED.items():
        name = name.replace(f".self_attn.{in_transformers}.", f".self_attn.{published}.")
    name = re.sub(r"^backbone\.", "model.", name)  # Nemotron-H's
    rest = re.sub(r"^(model\.)?(text_model|language_model)\.(model\.)?", "", name)
    return rest if rest == name or rest.startswith(("lm_head.", "output.")) else f"model.{rest}"
