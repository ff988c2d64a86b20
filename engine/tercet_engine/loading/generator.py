"""Puts a model that generates on its device, and sizes its steps and its cache.

A worker for our own decoder imports nothing of transformers here, and so starts in half the time.
"""

import logging
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import torch

from tercet_engine.loading.placement import Placement
from tercet_engine.loading.sizing import cache_blocks, estimated_room, measured_room
from tercet_engine.models.adapters import Adapter
from tercet_engine.models.architecture import Architecture
from tercet_engine.models.builder import load_decoder
from tercet_engine.models.checkpoint import Checkpoint
from tercet_engine.models.weights.dummy_weights import RandomWeights
from tercet_engine.models.weights.safetensors import Weights, decoder_name
from tercet_engine.runtime.device import CausalLM, LocalDevice
from tercet_engine.types.errors import as_load_error
from tercet_engine.types.options import Options
from tercet_kernels.interface import Capacity

if TYPE_CHECKING:
    from tercet_engine.models.fallback import FallbackArchitecture

logger = logging.getLogger(__name__)

_SCORED_ROWS = 64  # with fewer in a step, scoring a prompt would mostly wait for memory


class MemoryProfile(NamedTuple):
    blocks: int
    backend: str
    asynchronous: bool
    capacity: Capacity
    max_running: int
    draft_rows: int


@dataclass(frozen=True)
class GeneratorRecipe:
    model: str
    options: Options
    shape: "Architecture | FallbackArchitecture"
    sees: bool
    context: int

    def load(self, placement: Placement) -> "Generator":
        return Generator(self, placement)


class Generator:
    """What does not fit in memory is refused before the weights are downloaded."""

    def __init__(self, recipe: GeneratorRecipe, placement: Placement) -> None:
        self._recipe, self._placement = recipe, placement
        shape, options = recipe.shape, recipe.options
        self.checkpoint = checkpoint = Checkpoint(recipe.model, config_only=options.random_weights)
        if isinstance(shape, Architecture):
            self.backend = placement.backend(checkpoint, options)
        else:
            self.backend = placement.eager_backend(checkpoint, options, shape.default_dtype)
        self._failure = f"cannot set up the model on {self.backend.name}"
        self._tower = None
        size = shape.weight_bytes(self.backend.dtype, options.bits) // placement.shard.size
        if recipe.sees and placement.shard.rank == 0:
            from tercet_engine.vision.towers import find_tower

            self._tower = find_tower(checkpoint)
            size += self._tower.parameters * self._tower_dtype.itemsize if self._tower else 0
        self._room = estimated_room(size, self.backend, placement.neighbours)
        with as_load_error(self._failure):
            self._model = self._load(checkpoint)

    def measure(self) -> MemoryProfile:
        options, backend = self._recipe.options, self.backend
        on_cpu = backend.device.type == "cpu"
        max_running = options.max_running or (64 if on_cpu else 256)
        step_tokens = options.step_tokens or max(256 if on_cpu else 2048, 2 * max_running)
        draft_rows = min(8 if on_cpu else 32, step_tokens) if options.speculate else 0
        sampled_rows = max(max_running, draft_rows, min(_SCORED_ROWS, step_tokens))
        capacity = Capacity(step_tokens, sampled_rows, self._recipe.context)
        with as_load_error(self._failure):
            room = self._room if on_cpu else measured_room(self._model, backend, capacity)
        blocks = cache_blocks(
            self._model.cache_shapes,
            backend,
            room,
            options.kv_cache_tokens,
            self._placement.neighbours,
        )
        return MemoryProfile(
            blocks, backend.name, backend.asynchronous, capacity, max_running, draft_rows
        )

    def start(self, facts: MemoryProfile) -> LocalDevice:
        with as_load_error(self._failure):
            return LocalDevice(
                self._model,
                self.backend,
                facts.blocks,
                facts.capacity,
                self._tower.advance if self._tower else None,
            )

    def _load(self, checkpoint: Checkpoint) -> CausalLM:
        shape, options, backend = self._recipe.shape, self._recipe.options, self.backend
        if not isinstance(shape, Architecture):
            from tercet_engine.models.fallback import FallbackModel

            logger.info("%s runs on transformers' modules, which are slower than ours", shape.kind)
            return FallbackModel(shape, checkpoint, backend)
        shard, neighbours = self._placement.shard, self._placement.neighbours
        cache_blocks(
            shard.cache_shapes(shape), backend, self._room, options.kv_cache_tokens, neighbours
        )
        adapters = [Adapter(name, source) for name, source in options.lora.items()]
        if options.random_weights:
            weights: Weights = RandomWeights(backend.device)
        else:
            weights = Weights(checkpoint.weight_files())
        if self._tower:
            self._tower.load(weights, backend.device, self._tower_dtype)
        if self._recipe.sees:
            weights = weights.renamed(decoder_name)
            # The outer config and the inner one often disagree on this.
            may_tie = shape.tied_embeddings or bool(checkpoint.config.get("tie_word_embeddings"))
            has_head = any(name.startswith(("lm_head.", "output.")) for name in weights)
            shape = replace(shape, tied_embeddings=may_tie and not has_head)
        context = self._recipe.context
        return load_decoder(shape, weights, backend, context, options.bits, adapters, shard)

    @property
    def _tower_dtype(self) -> torch.dtype:
        """On most CPUs, PyTorch is several times slower in bfloat16."""
        return torch.float32 if self.backend.device.type == "cpu" else self.backend.dtype
