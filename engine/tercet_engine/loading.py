"""Loads a model, and sets up its scheduler and runner. This blocks, so a worker runs it."""

import logging
from dataclasses import dataclass, replace

import torch

from tercet_engine.embedding.batcher import Batcher
from tercet_engine.embedding.inputs import EmbeddingText
from tercet_engine.embedding.loading import load_encoder
from tercet_engine.errors import LoadError, one_line
from tercet_engine.grammar.guides import Guides
from tercet_engine.machine import available_cores
from tercet_engine.models.adapters import Adapter
from tercet_engine.models.architecture import Architecture
from tercet_engine.models.building import load_decoder
from tercet_engine.models.checkpoint import Checkpoint
from tercet_engine.models.fallback import Fallback, Outline
from tercet_engine.models.families import has_family, read_architecture
from tercet_engine.models.stand_ins import RandomWeights
from tercet_engine.models.weights import Weights, decoder_name
from tercet_engine.options import Options
from tercet_engine.plan import Runner
from tercet_engine.prompts import ModelText
from tercet_engine.runner import Model, ModelRunner
from tercet_engine.scheduler import Scheduler
from tercet_engine.sizing import cache_blocks, estimated_room, measured_room
from tercet_engine.text_loading import read_text
from tercet_engine.vision.towers import TOWERS, Tower
from tercet_kernels.interface import BLOCK_SIZE, Backend, BackendError, Capacity
from tercet_kernels.selection import choose_backend

logger = logging.getLogger(__name__)


_SCORED_ROWS = 64  # with fewer in a step, scoring a prompt would mostly wait for memory
_MASK_THREADS = 8


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    text: ModelText | EmbeddingText
    scheduler: Scheduler | Batcher
    runner: Runner
    backend: str
    overlap: bool
    max_running: int


def load_model(model: str, options: Options) -> LoadedModel:
    """Everything that can be refused is checked before the weights are downloaded."""
    checkpoint = Checkpoint(model, config_only=options.random_weights)
    return (_load_embedder if checkpoint.embeds else _load_generator)(checkpoint, options)


def _backend(checkpoint: Checkpoint, options: Options) -> Backend:
    stored_dtype = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    threads = options.threads or available_cores()
    try:
        return choose_backend(options.backend, options.device, options.dtype, stored_dtype, threads)
    except BackendError as error:
        raise LoadError(str(error)) from error


def _eager_backend(checkpoint: Checkpoint, options: Options, kind: str, dtype: str) -> Backend:
    """For a model that runs on transformers' modules. `dtype` is its default."""
    wishes = {
        "--quantize": options.bits,
        "--lora": options.lora,
        "--random-weights": options.random_weights,
        f"--backend {options.backend}": options.backend not in ("auto", "reference"),
    }
    for flag in filter(wishes.get, wishes):
        raise LoadError(f"{flag} is not supported for {kind}, which runs on transformers' modules")
    dtype = dtype if options.dtype == "auto" else options.dtype
    return _backend(checkpoint, replace(options, backend="reference", dtype=dtype))


def _load_embedder(checkpoint: Checkpoint, options: Options) -> LoadedModel:
    backend = _eager_backend(checkpoint, options, "an embedding model", "float32")
    on_cpu = backend.device.type == "cpu"
    max_running = options.max_running or (64 if on_cpu else 256)
    step_tokens = options.step_tokens or (1024 if on_cpu else 16384)
    encoder, text = load_encoder(
        checkpoint,
        backend,
        max_context=options.max_context,
        step_tokens=step_tokens,
        max_running=max_running,
    )
    return LoadedModel(
        text=text,
        scheduler=Batcher(step_tokens),
        runner=encoder,
        backend=backend.name,
        overlap=False,
        max_running=max_running,
    )


def _load_generator(checkpoint: Checkpoint, options: Options) -> LoadedModel:
    shape: Architecture | Outline
    kv_cache_tokens = options.kv_cache_tokens
    tower = _tower(checkpoint)
    settings = checkpoint.config
    if tower:
        outer = {key: settings[key] for key in ["quantization_config"] if key in settings}
        settings = {**tower.text_settings, **outer}
    if tower or has_family(settings):
        shape, backend = read_architecture(settings), _backend(checkpoint, options)
    else:
        shape = Outline(checkpoint.config)
        # Checkpoints from before configs had a dtype are in float32.
        dtype = "auto" if shape.config.dtype or shape.method else "float32"
        backend = _eager_backend(checkpoint, options, f"this {shape.kind} model", dtype)
    tower_bytes = tower.parameters * _tower_dtype(backend).itemsize if tower else 0
    room = estimated_room(shape.weight_bytes(backend.dtype, options.bits) + tower_bytes, backend)
    if isinstance(shape, Architecture):  # the fallback's are known only once it has run
        cache_blocks(shape.cache_shapes, backend, room, kv_cache_tokens)
    limits = (shape.max_positions, options.max_context, kv_cache_tokens)
    context = min(limit for limit in limits if limit)
    text = read_text(checkpoint, options.chat_template, shape.vocabulary, context, tower)

    on_cpu = backend.device.type == "cpu"
    max_running = options.max_running or (64 if on_cpu else 256)
    step_tokens = options.step_tokens or max(256 if on_cpu else 2048, 2 * max_running)
    draft_rows = min(8 if on_cpu else 32, step_tokens) if options.speculate else 0
    sampled_rows = max(max_running, draft_rows, min(_SCORED_ROWS, step_tokens))
    capacity = Capacity(step_tokens, sampled_rows, context)
    threads = min(options.threads or available_cores(), _MASK_THREADS)
    guides = Guides(text.grammar_vocabulary, threads) if text.grammar_vocabulary else None
    try:
        model = _model(shape, tower, checkpoint, backend, context, options)
        room = room if on_cpu else measured_room(model, backend, capacity)
        blocks = cache_blocks(model.cache_shapes, backend, room, kv_cache_tokens)
        runner = ModelRunner(model, backend, blocks, capacity, guides)
    except LoadError:
        raise
    except Exception as error:  # memory, a driver or a compiler
        raise LoadError(f"cannot set up the model on {backend.name}: {one_line(error)}") from error
    return LoadedModel(
        text=replace(text, context=min(context, blocks * BLOCK_SIZE)),
        scheduler=Scheduler(
            blocks=blocks,
            block_size=BLOCK_SIZE,
            step_tokens=step_tokens,
            max_running=max_running,
            draft_rows=draft_rows,
            sampled_rows=sampled_rows,
        ),
        runner=runner,
        backend=backend.name,
        overlap=backend.asynchronous if options.overlap is None else options.overlap,
        max_running=max_running,
    )


def _model(
    shape: Architecture | Outline,
    tower: Tower | None,
    checkpoint: Checkpoint,
    backend: Backend,
    context: int,
    options: Options,
) -> Model:
    if isinstance(shape, Outline):
        logger.info("%s runs on transformers' modules, which are slower than ours", shape.kind)
        return Fallback(shape, checkpoint, backend)
    adapters = [Adapter(name, source) for name, source in options.lora.items()]
    if options.random_weights:
        weights: Weights = RandomWeights(backend.device)
    else:
        weights = Weights(checkpoint.weight_files())
    if tower:
        tower.load(weights, backend.device, _tower_dtype(backend))
        weights = weights.renamed(decoder_name)
        # The outer config and the inner one often disagree on this.
        may_tie = shape.tied_embeddings or bool(checkpoint.config.get("tie_word_embeddings"))
        has_head = any(name.startswith(("lm_head.", "output.")) for name in weights)
        shape = replace(shape, tied_embeddings=may_tie and not has_head)
    return load_decoder(shape, weights, backend, context, options.bits, adapters)


def _tower(checkpoint: Checkpoint) -> Tower | None:
    make = TOWERS.get(str(checkpoint.config.get("model_type")))
    try:
        return make(checkpoint) if make else None
    except LoadError:
        raise
    except Exception as error:  # the checkpoint's files can say anything
        raise LoadError(f"cannot set up the vision tower: {one_line(error)}") from error


def _tower_dtype(backend: Backend) -> torch.dtype:
    """On most CPUs, PyTorch is several times slower in bfloat16."""
    return torch.float32 if backend.device.type == "cpu" else backend.dtype
