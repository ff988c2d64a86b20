"""Puts a model's weights on a device, and works out what else fits there. This blocks.

It runs in each worker too. For our own decoder it imports nothing of transformers, which halves the
time that a worker takes to start.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Protocol

import torch

from tercet_engine.embedding.encoder import Encoder
from tercet_engine.embedding.modules import Modules, default_prompt
from tercet_engine.loading.cache_keys import WeightKeys, contents_stamp
from tercet_engine.loading.description_cache import model_folder
from tercet_engine.loading.machine import available_cores
from tercet_engine.loading.sizing import cache_blocks, estimated_room, measured_room
from tercet_engine.loading.spec import EmbeddingShape, LoadSpec, MemoryProfile, Placement
from tercet_engine.models.adapters import Adapter
from tercet_engine.models.architecture import Architecture
from tercet_engine.models.checkpoint import Checkpoint
from tercet_engine.models.decoder import CausalLM, load_decoder
from tercet_engine.models.footprint import Footprint
from tercet_engine.models.pretrained import load_pretrained
from tercet_engine.models.sources import AnyCheckpoint
from tercet_engine.models.weights.dummy_weights import RandomWeights
from tercet_engine.models.weights.safetensors import Weights
from tercet_engine.runtime.device import Device, LocalDevice
from tercet_engine.types.errors import LoadError, as_load_error
from tercet_engine.types.options import EngineOptions
from tercet_engine.types.plan import CacheGroups
from tercet_kernels.caches import CacheLayout
from tercet_kernels.interface import Backend, BackendError, Capacity
from tercet_kernels.selection import choose_backend

logger = logging.getLogger(__name__)

_PROMPT_LOGPROB_ROWS = 64  # with fewer in a step, scoring a prompt would mostly wait for memory


class LoadedWeights(Protocol):
    """A model's weights, or one rank's shard of them, on their device."""

    backend: Backend
    block_salts: tuple[str, ...]
    """As in `MemoryProfile`."""

    def profile(self) -> MemoryProfile: ...

    def start(self, profile: MemoryProfile) -> Device:
        """Allocate the KV cache, and record the forward pass. The profile may be another rank's."""


def load_weights(spec: LoadSpec, placement: Placement, checkpoint: AnyCheckpoint) -> LoadedWeights:
    if spec.architecture is not None:
        return _GeneratorWeights(checkpoint, spec, placement)
    assert isinstance(checkpoint, Checkpoint)
    with as_load_error("cannot set up the embedding model"):
        return _EmbedderWeights(checkpoint, spec, placement)


class _GeneratorWeights:
    """A model that will not fit in memory is refused before its weights are downloaded."""

    def __init__(self, checkpoint: AnyCheckpoint, spec: LoadSpec, placement: Placement) -> None:
        self._checkpoint, self._spec, self._placement = checkpoint, spec, placement
        arch, options = spec.architecture, spec.options
        assert arch is not None
        if not isinstance(arch, Architecture):
            options = _for_transformers(options, arch.default_dtype)
        self.backend = backend = _choose_backend(checkpoint, options, placement)
        self._failure = f"cannot set up the model on {backend.name}"
        self._tower = None
        # On most CPUs, PyTorch is several times slower in bfloat16.
        self._tower_dtype = torch.float32 if backend.device.type == "cpu" else backend.dtype
        footprint = Footprint(arch, placement.shard) if isinstance(arch, Architecture) else arch
        size = footprint.weight_bytes(backend.dtype, options.weight_bits)
        if (
            spec.has_vision_tower
            and placement.shard.rank == 0
            and isinstance(checkpoint, Checkpoint)
        ):
            from tercet_engine.vision.towers import find_tower

            self._tower = find_tower(checkpoint)
            size += self._tower.parameters * self._tower_dtype.itemsize if self._tower else 0
        self._room = estimated_room(size, backend, placement.local_ranks)
        with as_load_error(self._failure):
            if isinstance(footprint, Footprint):
                self._cache_blocks(backend.cache_layout(footprint.cache_specs), self._room)
            check, lora = checkpoint.check_cancelled, options.lora or {}
            adapters = [Adapter(name, str(source), check) for name, source in lora.items()]
            files = [] if options.random_weights else checkpoint.weight_files()
            stamp = contents_stamp(files)
            is_packed = backend.name.startswith("cpu") and not options.random_weights
            keys = cache(partial(WeightKeys, checkpoint, spec, placement.shard))
            self.block_salts = (
                keys().block_salts(backend, adapters) if options.kv_disk_bytes else ()
            )
            if isinstance(arch, Architecture):
                caches_weights = is_packed and options.cache_bytes > 0
                self._model = self._load_decoder(arch, adapters, keys() if caches_weights else None)
            else:
                from tercet_engine.models.fallback import FallbackModel

                assert isinstance(checkpoint, Checkpoint)
                self._model = FallbackModel(arch, checkpoint, backend)
            if contents_stamp(files) != stamp:
                raise LoadError("the model's files changed while they were being read")

    def profile(self) -> MemoryProfile:
        options, backend = self._spec.options, self.backend
        on_cpu, max_running = backend.device.type == "cpu", _max_running(options, backend)
        step_tokens = options.step_tokens or max(256 if on_cpu else 2048, 2 * max_running)
        if not options.step_tokens and (cost := getattr(self._model, "step_cost", None)):
            step_tokens = cost.step_tokens(step_tokens, options.step_timeout, self._spec.context)
            max_running = min(max_running, step_tokens)  # a decode takes a token of the budget too
        draft_rows = 0 if options.speculate == "off" else min(8 if on_cpu else 32, step_tokens)
        logit_rows = max(max_running, draft_rows, min(_PROMPT_LOGPROB_ROWS, step_tokens))
        capacity = Capacity(step_tokens + self._spec.image_tokens, logit_rows, self._spec.context)
        with as_load_error(self._failure):
            room = self._room if on_cpu else measured_room(self._model, backend, capacity)
        layout = backend.cache_layout(self._model.cache_specs)
        return MemoryProfile(
            self._cache_blocks(layout, room),
            capacity,
            max_running,
            backend.name,
            backend.asynchronous,
            draft_rows,
            groups=CacheGroups(layout.windows, layout.state_blocks),
            has_vision_tower=self._tower is not None,
            block_bytes=layout.block_bytes,
            block_salts=self.block_salts,
        )

    def start(self, profile: MemoryProfile) -> Device:
        stages = self._tower.run_stage if self._tower else None
        with as_load_error(self._failure):
            return LocalDevice(self._model, self.backend, profile.blocks, profile.capacity, stages)

    def _cache_blocks(self, layout: CacheLayout, room: int) -> int:
        tokens, ranks = self._spec.options.kv_cache_tokens, self._placement.local_ranks
        return cache_blocks(layout, self.backend, room, tokens, ranks)

    def _load_decoder(
        self, arch: Architecture, adapters: Sequence[Adapter], keys: WeightKeys | None
    ) -> CausalLM:
        spec, checkpoint, backend = self._spec, self._checkpoint, self.backend
        options, shard = spec.options, replace(self._placement.shard, exact=spec.options.exact)
        check = checkpoint.check_cancelled
        if options.random_weights:
            weights: Weights = RandomWeights(backend.device, check)
        else:
            weights = checkpoint.weights(arch.names)
        if self._tower:
            try:
                self._tower.load(weights, backend.device, self._tower_dtype)
            except LoadError as error:
                self._tower.leave_out(error)
                self._tower = None
        load = partial(
            load_decoder, arch, weights, backend, spec.context, options.weight_bits, adapters, shard
        )
        if not (keys and (folder := model_folder(options))):
            return load()
        from tercet_engine.loading.packed_weights import PackedWeights  # it needs the extension

        decoder = load(packed := PackedWeights(folder, keys.matrices))
        if not packed.is_warm and keys.is_current():
            packed.save(check)
        return decoder


class _EmbedderWeights:
    block_salts: tuple[str, ...] = ()

    def __init__(self, checkpoint: Checkpoint, spec: LoadSpec, placement: Placement) -> None:
        from tercet_engine.models.configs import check_own_code, read_config

        # These two may be meant for another served model.
        options = spec.options.model_copy(update={"exact": False, "kv_cache_dtype": "auto"})
        options = _for_transformers(options, "float32")
        self.backend = backend = _choose_backend(checkpoint, options, placement)
        modules = Modules(checkpoint, backend.device)
        if default_prompt(checkpoint) and not modules.includes_prompt:
            raise LoadError("a default prompt that is left out of the pooling is not supported")
        if checkpoint.config.get("is_encoder_decoder"):
            raise LoadError("an embedding model with an encoder and a decoder is not supported")
        config = read_config(checkpoint.config)
        check_own_code(config, checkpoint.read("tokenizer_config.json"))
        transformer = load_pretrained(
            "AutoModel", checkpoint, backend, headless=True, config=config
        )
        transformer.config.use_cache = False
        self._encoder = Encoder(transformer, modules, backend)
        shape = EmbeddingShape(
            vocabulary=transformer.get_input_embeddings().num_embeddings,
            max_positions=getattr(transformer.config, "max_position_embeddings", None),
            dimensions=self._encoder.encode([[0]]).shape[1],
            normalized=modules.normalized,
        )
        max_running = _max_running(options, backend)
        step_tokens = options.step_tokens or (1024 if backend.device.type == "cpu" else 16384)
        capacity = Capacity(step_tokens, max_running, 0)
        self._profile = MemoryProfile(0, capacity, max_running, backend.name, embedding=shape)

    def profile(self) -> MemoryProfile:
        return self._profile

    def start(self, profile: MemoryProfile) -> Device:
        return self._encoder


def _max_running(options: EngineOptions, backend: Backend) -> int:
    return options.max_running or (64 if backend.device.type == "cpu" else 256)


def _for_transformers(options: EngineOptions, default_dtype: str) -> EngineOptions:
    """transformers' modules run only on the reference backend."""
    dtype = default_dtype if options.dtype == "auto" else options.dtype
    device = "cpu" if options.backend.startswith("cpu") else options.device
    return options.model_copy(update={"backend": "reference", "dtype": dtype, "device": device})


def _wants_gpu(options: EngineOptions) -> bool:
    if options.device == "auto":
        return not options.backend.startswith("cpu") and torch.cuda.is_available()
    return options.device.partition(":")[0] == "cuda"


def _choose_backend(checkpoint: AnyCheckpoint, options: EngineOptions, where: Placement) -> Backend:
    first = (device := options.device).partition(":")[2]
    if _wants_gpu(options) and (first or "0").isdecimal():
        device = f"cuda:{int(first or 0) + where.gpu}"
    stored_dtype = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    threads = options.threads or max(available_cores() // where.local_ranks, 1)
    try:
        return choose_backend(
            *(options.backend, device, options.dtype, stored_dtype, threads),
            exact=options.exact,
            fp8_kv=options.kv_cache_dtype == "fp8",
        )
    except BackendError as error:
        raise LoadError(str(error)) from error
