"""Puts an embedder's or a reranker's weights on a device. This blocks, and may run in a worker."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tercet_engine.checkpoints.sentence_modules import SentenceConfig
from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.loading.backends import choose_max_running, for_transformers, open_backend
from tercet_engine.loading.encoder_modules import load_modules
from tercet_engine.loading.memory.amounts import device_id
from tercet_engine.loading.memory.sizing import Room
from tercet_engine.loading.spec import EmbeddingShape, LoadSpec, MemoryProfile, Placement
from tercet_engine.models.embedders.eager import EagerEncoder
from tercet_engine.models.embedders.packed import PackedEncoder
from tercet_engine.runtime.encoder_runner import Encoder
from tercet_engine.types.encoding import Tokens
from tercet_engine.types.errors import LoadError
from tercet_engine.types.options import EngineOptions
from tercet_kernels.cpu.loading import cpu_backend, cpu_variants
from tercet_kernels.interface import Backend, Capacity

logger = logging.getLogger(__name__)

_CPU_STEP_TOKENS, _GPU_STEP_TOKENS = 1024, 16384


class EncoderWeights:
    """On our own kernels where they have the family, and otherwise on transformers' modules."""

    block_salts: tuple[str, ...] = ()

    def __init__(self, checkpoint: AnyCheckpoint, spec: LoadSpec, placement: Placement) -> None:
        from tercet_engine.checkpoints.configs import check_own_code, read_config
        from tercet_engine.models.families.encoders import find_encoder

        # These two may be meant for another served model.
        options = spec.options.model_copy(update={"exact": False, "kv_cache_dtype": "auto"})
        backend = open_backend(checkpoint, for_transformers(options, "float32"), placement)
        modules = load_modules(checkpoint, backend.device)
        if checkpoint.config.get("is_encoder_decoder") and not modules.classifies:
            raise LoadError("a model with an encoder and a decoder is not supported")
        config = read_config(checkpoint.config)
        check_own_code(config, checkpoint.read("tokenizer_config.json"), modules.auto_class)
        on_cpu = backend.device.type == "cpu"
        rows = options.step_tokens or (_CPU_STEP_TOKENS if on_cpu else _GPU_STEP_TOKENS)
        arch = find_encoder(config, classifies=modules.classifies)
        model: PackedEncoder | EagerEncoder
        with _blaming_own_code(config):
            if arch and on_cpu and _allows_our_kernels(options):
                weights = checkpoint.weights({})
                backend = _cpu_backend(options, weights)
                stated = SentenceConfig(checkpoint).transformer.get("max_seq_length")
                limits = config.max_position_embeddings, arch.body.max_positions, stated
                context = min(filter(None, [*limits, options.max_context]))
                weight_bytes = _check_fit(weights, backend, spec)
                model = PackedEncoder(arch, weights, modules, backend, rows, context)
            else:
                if options.backend not in ("auto", "reference"):
                    problem = "--backend %s does not apply: this runs on transformers' modules"
                    logger.warning(problem, options.backend)
                weight_bytes = _check_fit(checkpoint.weights({}), backend, spec)
                model = EagerEncoder(checkpoint, config, modules, backend, rows)
        self.backend, self._encoder = backend, Encoder(model, modules.dimensions, backend)
        shape = EmbeddingShape(
            vocabulary=model.vocabulary,
            max_positions=model.max_positions,
            dimensions=self._encoder.encode([Tokens((0,))]).shape[1],
            normalized=modules.normalized,
            token_types=model.token_types,
        )
        max_running = choose_max_running(options, backend)
        capacity = Capacity(rows, max_running, 0)
        self._profile = MemoryProfile(
            0,
            capacity,
            max_running,
            backend.name,
            embedding=shape,
            weight_bytes=weight_bytes,
            dtype=str(backend.dtype).removeprefix("torch."),
            devices=(device_id(backend.device),),
        )

    def profile(self) -> MemoryProfile:
        return self._profile

    def start(self, profile: MemoryProfile) -> Encoder:
        return self._encoder


def encoder_bytes(checkpoint: AnyCheckpoint, options: EngineOptions) -> int:
    """Its weights in memory, before a backend has been chosen."""
    weights = checkpoint.weights({})
    is_narrow = options.dtype == "float16" or _in_bfloat16(options, weights)
    return _bytes_of(weights, 2 if is_narrow else 4)


def _check_fit(weights: Weights, backend: Backend, spec: LoadSpec) -> int:
    """Returns the weights' bytes in memory."""
    size = _bytes_of(weights, backend.dtype.itemsize, is_packed=backend.name != "reference")
    Room(spec, backend.device, size, local_ranks=1).check()
    return size


def _bytes_of(weights: Weights, float_bytes: int, *, is_packed: bool = True) -> int:
    """Our kernels keep quantized matrices as they are, but for BERT's tables of embeddings."""
    total = 0.0
    for name in weights:
        bits = weights.quantized_bits(name) if is_packed and "_embeddings." not in name else None
        total += math.prod(weights.shape(name) or ()) * (bits / 8 if bits else float_bytes)
    return int(total)


def _allows_our_kernels(options: EngineOptions) -> bool:
    wanted = options.backend == "auto" or options.backend.startswith("cpu")
    return wanted and options.dtype != "float16" and bool(cpu_variants())


def _in_bfloat16(options: EngineOptions, weights: Weights) -> bool:
    """By default no weight is rounded: it is bfloat16 only if the matrices are stored so."""
    stored = {weights.dtype(name) for name in weights if name.endswith(".weight")}
    return options.dtype == "bfloat16" or (options.dtype == "auto" and stored == {torch.bfloat16})


def _cpu_backend(options: EngineOptions, weights: Weights) -> Backend:
    in_bfloat16 = _in_bfloat16(options, weights)
    variant = options.backend if "-" in options.backend else None
    threads = torch.get_num_threads()  # `open_backend` has chosen them
    return cpu_backend(variant, threads, torch.bfloat16 if in_bfloat16 else torch.float32)


@contextmanager
def _blaming_own_code(config: Any) -> Iterator[None]:
    """A checkpoint with code of its own often has a known model type, and other tensors."""
    try:
        yield
    except LoadError as error:
        if getattr(config, "auto_map", None) and "the weights" in str(error):
            problem = "this model needs code of its own, which is never run"
            raise LoadError(f"{problem}: {error}") from error
        raise
