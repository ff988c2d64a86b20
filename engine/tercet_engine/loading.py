"""Loads a model, and sets up its scheduler and runner. This blocks, so a worker runs it."""

import logging
from dataclasses import dataclass, replace

from tercet_engine.embedding.batcher import Batcher
from tercet_engine.embedding.inputs import EmbeddingText
from tercet_engine.embedding.loading import load_encoder
from tercet_engine.errors import InvalidRequestError, LoadError, one_line
from tercet_engine.grammar.guides import Guides
from tercet_engine.grammar.vocabulary import Vocabulary
from tercet_engine.machine import available_cores
from tercet_engine.markup.detection import detect_markup
from tercet_engine.models.checkpoint import Checkpoint
from tercet_engine.models.llama import load_decoder, read_architecture
from tercet_engine.models.stand_ins import STAND_IN_TEMPLATE, RandomWeights, stand_in_tokenizer
from tercet_engine.models.weights import Weights
from tercet_engine.options import Options
from tercet_engine.plan import Runner
from tercet_engine.prompts import ModelText
from tercet_engine.runner import ModelRunner
from tercet_engine.sampling import model_defaults
from tercet_engine.scheduler import Scheduler
from tercet_engine.sizing import cache_blocks, estimated_room, measured_room
from tercet_engine.tokenizer import Tokenizer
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


def _load_embedder(checkpoint: Checkpoint, options: Options) -> LoadedModel:
    if options.bits or options.random_weights or options.backend not in ("auto", "reference"):
        raise LoadError(
            "an embedding model runs on the reference back end, with its weights as they are"
        )
    dtype = "float32" if options.dtype == "auto" else options.dtype
    backend = _backend(checkpoint, replace(options, backend="reference", dtype=dtype))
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
    architecture = read_architecture(checkpoint.config)
    backend = _backend(checkpoint, options)
    bits, kv_cache_tokens = options.bits, options.kv_cache_tokens
    room = estimated_room(architecture, backend, bits)
    blocks = cache_blocks(architecture, backend, room, kv_cache_tokens)
    limits = (architecture.max_positions, options.max_context, kv_cache_tokens)
    context = min(limit for limit in limits if limit)
    text = _model_text(checkpoint, options.chat_template, architecture.vocabulary, context)

    on_cpu = backend.device.type == "cpu"
    max_running = options.max_running or (64 if on_cpu else 256)
    step_tokens = options.step_tokens or max(256 if on_cpu else 2048, 2 * max_running)
    draft_rows = min(8 if on_cpu else 32, step_tokens) if options.speculate else 0
    sampled_rows = max(max_running, draft_rows, min(_SCORED_ROWS, step_tokens))
    capacity = Capacity(step_tokens, sampled_rows, context)
    threads = min(options.threads or available_cores(), _MASK_THREADS)
    guides = Guides(text.grammar_vocabulary, threads) if text.grammar_vocabulary else None
    weights = (
        RandomWeights(backend.device)
        if options.random_weights
        else Weights(checkpoint.weight_files())
    )
    try:
        decoder = load_decoder(architecture, weights, backend, context, bits)
        if not on_cpu:
            room = measured_room(decoder, backend, capacity)
            blocks = cache_blocks(architecture, backend, room, kv_cache_tokens)
        runner = ModelRunner(decoder, backend, blocks, capacity, guides)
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


def _model_text(
    checkpoint: Checkpoint, chat_template: str | None, vocabulary: int, context: int
) -> ModelText:
    tokenizer = (
        Tokenizer(checkpoint.folder, chat_template)
        if checkpoint.has_tokenizer
        else Tokenizer(stand_in_tokenizer(vocabulary), chat_template or STAND_IN_TEMPLATE)
    )
    try:
        defaults = model_defaults(checkpoint.generation_config)
    except InvalidRequestError as error:
        raise LoadError(f"generation_config.json is not valid: {error}") from error
    # Fine-tunes often get one of these wrong, so any of them ends a reply.
    sources = [
        tokenizer.eos_token_id,
        tokenizer.end_of_turn(),
        checkpoint.config.get("eos_token_id"),
        checkpoint.generation_config.get("eos_token_id"),
    ]
    end_tokens = frozenset(
        token
        for source in sources
        for token in (source if isinstance(source, list) else [source])
        if isinstance(token, int) and 0 <= token < vocabulary
    )
    names = ", ".join(f"{tokenizer.name(token)} ({token})" for token in sorted(end_tokens))
    logger.info("end tokens: %s", names or "none")
    try:
        grammar_vocabulary = Vocabulary(tokenizer, vocabulary, end_tokens)
    except ValueError as error:
        logger.warning("replies cannot be constrained with this tokenizer: %s", one_line(error))
        grammar_vocabulary = None
    markup = detect_markup(tokenizer)
    return ModelText(
        tokenizer, vocabulary, context, end_tokens, defaults, markup, grammar_vocabulary
    )
