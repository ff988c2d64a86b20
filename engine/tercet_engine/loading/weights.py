"""Puts a model's weights on a device, and works out what else fits there. This blocks.

It runs in each worker too. For our own decoder it imports nothing of transformers, which halves the
time that a worker takes to start.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from tercet_engine.checkpoints.adapters import Adapter
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.checkpoints.gguf.selection import loads_from_gguf
from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.checkpoints.weights.dummy_weights import RandomWeights
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.checkpoints.whisper import is_whisper
from tercet_engine.loading.backends import (
    choose_max_running,
    choose_threads,
    for_transformers,
    open_backend,
    speculates,
)
from tercet_engine.loading.encoder_weights import EncoderWeights
from tercet_engine.loading.memory.amounts import device_id
from tercet_engine.loading.memory.footprint import footprint_of
from tercet_engine.loading.memory.sizing import Room, measured_room
from tercet_engine.loading.spec import LoadSpec, MemoryProfile, Placement
from tercet_engine.loading.speech_weights import SpeechWeights
from tercet_engine.loading.step_costs import cost_model, mtp_cost_model
from tercet_engine.models.adapter_tables import table_bytes
from tercet_engine.models.architecture import Architecture
from tercet_engine.models.decoder import CausalLM, load_decoder
from tercet_engine.models.mtp_head import find_mtp_module
from tercet_engine.models.projections import MatrixCache
from tercet_engine.runtime.device import Device, LocalDevice
from tercet_engine.scheduler.cost_model import CostModel
from tercet_engine.types.errors import LoadError, MtpHeadError, as_load_error
from tercet_engine.types.options import EngineOptions
from tercet_engine.types.plan import CacheGroups
from tercet_kernels.interface import Backend, Capacity

_MIN_LOGIT_ROWS = 64  # with fewer, drafts and the scoring of a prompt would mostly wait for memory


class LoadedWeights(Protocol):
    """A model's weights, or one rank's shard of them, on their device."""

    backend: Backend
    block_salts: tuple[str, ...]
    """As in `MemoryProfile`."""

    def profile(self) -> MemoryProfile: ...

    def start(self, profile: MemoryProfile) -> Any:
        """A `Device` with its KV cache, or another task's. `profile` may be another rank's."""


class WeightCache(Protocol):
    """What a load needs of the caches on disk."""

    mtp_module: str
    """As in the architecture that is being loaded."""

    def block_salts(self, backend: Backend, adapters: Sequence[Adapter]) -> tuple[str, ...]: ...

    def load(self, backend: Backend, load: Callable[[MatrixCache | None], CausalLM]) -> CausalLM:
        """Call `load` with an earlier load's matrices, or else keep those that it makes."""


def load_weights(
    spec: LoadSpec, placement: Placement, checkpoint: AnyCheckpoint, cache: WeightCache
) -> LoadedWeights:
    if spec.architecture is not None:
        return _GeneratorWeights(checkpoint, spec, placement, cache)
    if is_whisper(checkpoint):
        with as_load_error("cannot set up the speech model"):
            return SpeechWeights(checkpoint, spec, placement)
    with as_load_error("cannot set up the embedding model"):
        return EncoderWeights(checkpoint, spec, placement)


class _GeneratorWeights:
    """A model that will not fit in memory is refused before its weights are downloaded."""

    def __init__(
        self, checkpoint: AnyCheckpoint, spec: LoadSpec, placement: Placement, cache: WeightCache
    ) -> None:
        self._checkpoint, self._spec, self._placement = checkpoint, spec, placement
        arch, options = spec.architecture, spec.options
        assert arch is not None
        if not isinstance(arch, Architecture):
            options = for_transformers(options, arch.default_dtype)
        self.backend = backend = open_backend(checkpoint, options, placement)
        self._failure = f"cannot set up the model on {backend.name}"
        self._tower = None
        self._cost_model: CostModel | None = None
        self._mtp_cost: CostModel | None = None
        self._has_optional_head, self._head_block_bytes, self._table_bytes = False, 0, 0
        if spec.has_vision_tower and placement.shard.rank == 0:
            from tercet_engine.vision.towers import find_tower

            self._tower = find_tower(checkpoint)
        with as_load_error(self._failure):
            self._check_fit(options)
            if not (options.random_weights or checkpoint.has_weights_on_disk()):
                checkpoint.weight_files()
                self._check_fit(options)  # by the tensors' own sizes, and the memory that is left
            check, lora = checkpoint.check_cancelled, options.lora or {}
            adapters = [Adapter(name, str(source), check) for name, source in lora.items()]
            if isinstance(arch, Architecture) and adapters:
                self._table_bytes = table_bytes(adapters, arch, backend.dtype)
                self._check_fit(options)
            files = [] if options.random_weights else checkpoint.weight_files()
            stamp = _stamp(files)
            if isinstance(arch, Architecture):
                self._model = self._load_ours(arch, adapters, cache)
            else:
                from tercet_engine.models.fallback import FallbackModel

                assert isinstance(checkpoint, Checkpoint)
                self._model = FallbackModel(arch, checkpoint, backend)
            self.block_salts = cache.block_salts(backend, adapters)
            if _stamp(files) != stamp:
                raise LoadError("the model's files changed while they were being read")

    def profile(self) -> MemoryProfile:
        options, backend = self._spec.options, self.backend
        on_cpu, max_running = backend.device.type == "cpu", choose_max_running(options, backend)
        step_tokens = options.step_tokens or max(256 if on_cpu else 2048, 2 * max_running)
        if not options.step_tokens and (cost := getattr(self._model, "step_cost", None)):
            step_tokens = cost.step_tokens(step_tokens, options.step_timeout, self._spec.context)
            max_running = min(max_running, step_tokens)  # a decode takes a token of the budget too
        logit_rows = max(max_running, min(_MIN_LOGIT_ROWS, step_tokens))
        draft_rows = min(logit_rows, step_tokens) if speculates(options, backend) else 0
        capacity = Capacity(step_tokens + self._spec.image_tokens, logit_rows, self._spec.context)
        layout = backend.cache_layout(self._model.cache_specs)
        with self._setting_up():
            if not on_cpu:
                self._room.set_measured(measured_room(self._model, backend, capacity))
            blocks = self._room.cache_blocks(layout, self._head_block_bytes)
        return MemoryProfile(
            blocks,
            capacity,
            max_running,
            backend.name,
            backend.asynchronous,
            draft_rows,
            groups=CacheGroups(layout.windows, layout.state_blocks),
            cost_model=self._cost_model,
            has_vision_tower=self._tower is not None,
            block_bytes=layout.block_bytes,
            weight_bytes=self._weight_bytes,
            dtype=str(backend.dtype).removeprefix("torch."),
            block_salts=self.block_salts,
            devices=(device_id(backend.device),),
            mtp_cost=self._mtp_cost,
            draft=self._spec.draft_profile,
        )

    def start(self, profile: MemoryProfile) -> Device:
        stages = self._tower.run_stage if self._tower else None
        with self._setting_up():
            return LocalDevice(self._model, self.backend, profile.blocks, profile.capacity, stages)

    def _check_fit(self, options: EngineOptions) -> None:
        arch, backend, placement = self._spec.architecture, self.backend, self._placement
        assert arch is not None
        layout, smaller = None, dict[str, int]()
        if isinstance(arch, Architecture):
            bits, compresses = options.weight_bits, backend.compresses
            whole = bare = footprint_of(arch, self._checkpoint, placement.shard)
            if arch.mtp_module:
                bare = footprint_of(replace(arch, mtp_module=""), self._checkpoint, placement.shard)
            size = whole.weight_bytes(backend.dtype, bits, compresses=compresses)
            config = self._checkpoint.config
            as_gguf = loads_from_gguf((config.get("text_config") or config).get("model_type"))
            sizes = whole.smaller_sizes(backend.dtype, as_gguf=as_gguf)
            smaller = {way: size - own for way, own in sizes.items()}
            # A step reads either the LM head or its screen.
            read = bare.weight_bytes(backend.dtype, bits, compresses=compresses)
            read -= bare.screen_bytes(bits, compresses=compresses)
            layout = backend.cache_layout(whole.cache_specs)
            ranks, threads = placement.shard.size, choose_threads(options, placement)
            setup = bare.parameters * ranks, read * ranks, backend.name, threads
            self._cost_model = cost_model(arch, *setup, layout.state_blocks * layout.block_bytes)
            if arch.mtp_module:
                own = (whole.parameters - bare.parameters) * ranks
                self._mtp_cost = mtp_cost_model(arch, own, *setup)
                without = backend.cache_layout(bare.cache_specs)
                self._head_block_bytes = layout.block_bytes - without.block_bytes
        else:
            size = arch.weight_bytes(backend.dtype)
        size += self._table_bytes
        self._weight_bytes = size + (self._tower.weight_bytes(backend) if self._tower else 0)
        self._room = Room(self._spec, backend.device, self._weight_bytes, placement.local_ranks)
        self._room.check(layout, smaller, beside_later_models=self._has_optional_head)

    def _load_ours(
        self, arch: Architecture, adapters: Sequence[Adapter], cache: WeightCache
    ) -> CausalLM:
        checkpoint, backend, options = self._checkpoint, self.backend, self._spec.options
        if options.random_weights:
            weights: Weights = RandomWeights(backend.device, checkpoint.check_cancelled)
        else:
            weights = checkpoint.weights(arch.names)
        is_default = options.speculate == "auto" and speculates(options, backend)
        is_default = is_default and not (options.random_weights or self._spec.skips_mtp_head)
        if is_default or options.speculate == "mtp":
            arch = replace(arch, mtp_module=find_mtp_module(arch, weights))
        if arch.mtp_module:
            self._spec, self._has_optional_head = self._spec._replace(architecture=arch), is_default
            with self._setting_up():
                self._check_fit(options)
        elif options.speculate == "mtp":
            raise LoadError("--speculate mtp needs a multi-token head, and this model has none")
        cache.mtp_module = arch.mtp_module
        return cache.load(backend, partial(self._load_decoder, arch, weights, adapters))

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        """For work that may lack memory, which a head that nobody asked for must not cause."""
        try:
            with as_load_error(self._failure):
                yield
        except LoadError as error:
            if self._has_optional_head:
                raise MtpHeadError(str(error)) from error
            raise

    def _load_decoder(
        self,
        arch: Architecture,
        weights: Weights,
        adapters: Sequence[Adapter],
        matrices: MatrixCache | None,
    ) -> CausalLM:
        spec, backend = self._spec, self.backend
        options, shard = spec.options, replace(self._placement.shard, exact=spec.options.exact)
        if self._tower:
            try:
                self._tower.load(weights, backend)
            except LoadError as error:
                self._tower.leave_out(error)
                self._tower = None
        bits = options.weight_bits
        return load_decoder(arch, weights, backend, spec.context, bits, adapters, shard, matrices)


def _stamp(files: Iterable[Path]) -> list[tuple[int, ...]]:
    """It changes when they are written or replaced, but not with their owner or their links."""
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files)]
