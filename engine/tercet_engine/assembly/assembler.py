"""What the assembly of decoders and that of encoders have in common."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from tercet_engine.checkpoints.sources import AnyCheckpoint, fingerprint
from tercet_engine.disk_cache.prefixes import DiskPrefixes
from tercet_engine.disk_cache.weight_cache import load_with_cache
from tercet_engine.distributed.group import RemoteDevice
from tercet_engine.loading.spec import LoadSpec, MemoryProfile, Placement
from tercet_engine.runtime.bridge import Bridge
from tercet_engine.runtime.core import Core
from tercet_engine.tasks.task import Task
from tercet_engine.types.info import ModelInfo
from tercet_engine.types.options import EngineOptions

logger = logging.getLogger(__name__)


class Assembled(NamedTuple):
    bridge: Bridge
    prefixes: DiskPrefixes | None = None


class Assembler(ABC):
    """It has read a model's configs and tokenizer, and waits for its weights."""

    remote_device: ClassVar[type[RemoteDevice]]
    """Its device, if the weights are in workers."""
    spec: LoadSpec
    _checkpoint: AnyCheckpoint

    def load_in_this_process(self) -> tuple[MemoryProfile, Any]:
        weights = load_with_cache(self.spec, Placement(), self._checkpoint)
        profile = weights.profile()
        return profile, weights.start(profile)

    @abstractmethod
    def assemble(self, profile: MemoryProfile, device: Any) -> Assembled:
        """Its scheduler and runner."""

    @abstractmethod
    def tasks(self, profile: MemoryProfile, core: Core) -> Sequence[Task[Any, Any]]:
        """The first is what the model is mainly for."""

    @abstractmethod
    def info(self) -> ModelInfo: ...

    def fingerprint(self) -> bytes:
        """Of its weights, once they have been loaded."""
        return fingerprint(
            [] if self.spec.options.random_weights else self._checkpoint.weight_files()
        )

    def _info(self, **own: Any) -> ModelInfo:
        checkpoint = self._checkpoint
        text = checkpoint.config.get("text_config") or checkpoint.config
        has_files = checkpoint.has_weights_on_disk() and not self.spec.options.random_weights
        files = checkpoint.weight_files() if has_files else []
        return ModelInfo(
            family=str(checkpoint.config.get("model_type", "")),
            hidden_size=text.get("hidden_size"),
            format=checkpoint.format,
            precision=checkpoint.precision,
            file_bytes=sum(file.stat().st_size for file in files),
            **own,
        )


def on_one_device(options: EngineOptions) -> EngineOptions:
    """For a model that cannot be sharded. With `--tp`, it still gets a worker."""
    return options.model_copy(update={"tp": 1, "isolate": options.isolate or options.tp > 1})


def choose_context(max_context: int | None, limits: Mapping[str, int | None]) -> int:
    """The least of `--max-context` and the limits. Each of those is under the name of its cause."""
    stated = {cause: limit for cause, limit in limits.items() if limit and limit > 0}
    cause = min(stated, key=stated.__getitem__)
    if max_context and max_context > stated[cause]:
        log_cap(max_context, stated[cause], cause)
    return min(max_context or stated[cause], stated[cause])


def log_cap(max_context: int | None, context: int, cause: str) -> None:
    """It is a warning only if more was asked for."""
    asked = f"--max-context {max_context}" if max_context else "the context"
    level = logging.WARNING if max_context else logging.INFO
    logger.log(level, "%s is capped at %d tokens by %s", asked, context, cause)
