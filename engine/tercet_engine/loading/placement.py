"""The place of one process in computing a model, and the back end that it gets there."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from tercet_engine.loading.machine import available_cores
from tercet_engine.models.checkpoint import Checkpoint
from tercet_engine.models.shard import UNSHARDED, Shard
from tercet_engine.types.errors import LoadError
from tercet_engine.types.options import Options
from tercet_kernels.interface import Backend, BackendError
from tercet_kernels.selection import choose_backend


@dataclass(frozen=True)
class Placement:
    shard: Shard = UNSHARDED
    neighbours: int = 1
    """How many ranks are on its machine, itself included."""
    gpu: int = 0
    """Counted from the one that the options name."""

    def backend(self, checkpoint: Checkpoint, options: Options) -> Backend:
        stored_dtype = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
        threads = options.threads or max(available_cores() // self.neighbours, 1)
        try:
            device = self._device(options)
            return choose_backend(options.backend, device, options.dtype, stored_dtype, threads)
        except BackendError as error:
            raise LoadError(str(error)) from error

    def eager_backend(self, checkpoint: Checkpoint, options: Options, dtype: str) -> Backend:
        """For a model that runs on transformers' modules. `dtype` is its default."""
        dtype = dtype if options.dtype == "auto" else options.dtype
        device = "cpu" if options.backend.startswith("cpu") else options.device
        return self.backend(
            checkpoint, replace(options, backend="reference", dtype=dtype, device=device)
        )

    def _device(self, options: Options) -> str:
        kind, _, first = options.device.partition(":")
        if kind == "auto" and not options.backend.startswith("cpu") and torch.cuda.is_available():
            kind = "cuda"
        if kind == "cuda" and (first or "0").isdecimal():
            return f"cuda:{int(first or 0) + self.gpu}"
        return options.device


class LoadedWeights(Protocol):
    """A model's weights, or one rank's share of them, on their device."""

    checkpoint: Checkpoint
    backend: Backend

    def measure(self) -> Any:
        """What the engine has to know, as plain data. Of several ranks', the least holds."""

    def start(self, facts: Any) -> Any:
        """What computes the steps."""


class LoadSpec(Protocol):
    """All that a process needs to load a model. It pickles."""

    def load(self, placement: Placement) -> LoadedWeights: ...
