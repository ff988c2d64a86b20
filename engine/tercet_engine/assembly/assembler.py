"""What the loaders of generating models and of encoders have in common."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.disk_cache.prefixes import DiskPrefixes
from tercet_engine.inputs.text import TextInputs
from tercet_engine.loading.spec import LoadSpec, MemoryProfile, Placement
from tercet_engine.loading.weights import load_weights
from tercet_engine.runtime.bridge import Bridge
from tercet_engine.runtime.device import Device
from tercet_engine.scheduler.interface import SchedulerInterface
from tercet_engine.tasks.reranking import Reranker
from tercet_engine.types.errors import LoadError
from tercet_engine.types.options import EngineOptions
from tercet_engine.types.plan import Runner


class Assembled(NamedTuple):
    bridge: Bridge
    inputs: TextInputs
    prefixes: DiskPrefixes | None = None
    reranker: Reranker | None = None


class ModelLoader(ABC):
    spec: LoadSpec
    _checkpoint: AnyCheckpoint

    def load_in_this_process(self) -> tuple[MemoryProfile, Device]:
        weights = load_weights(self.spec, Placement(), self._checkpoint)
        profile = weights.profile()
        return profile, weights.start(profile)

    @abstractmethod
    def assemble(self, profile: MemoryProfile, device: Device) -> Assembled: ...

    def _bridge(self, scheduler: SchedulerInterface, runner: Runner, overlap: bool) -> Bridge:
        timeout = self.spec.options.step_timeout
        return Bridge(scheduler, runner, step_timeout=timeout, overlap=overlap)


def flags_for_our_decoder(options: EngineOptions) -> list[str]:
    """The flags that were given, and that a model on transformers' modules cannot follow."""
    flags = {
        "--lora": options.lora,
        "--random-weights": options.random_weights,
        "--quantize": options.quantize,
        f"--backend {options.backend}": options.backend not in ("auto", "reference"),
        "--tp": options.tp > 1,
    }
    return list(filter(flags.get, flags))


def unsupported_flag(flag: str, kind: str) -> LoadError:
    return LoadError(f"{flag} is not supported for {kind}, which runs on transformers' modules")
