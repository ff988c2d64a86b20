"""Loads a model, and sets up its scheduler and runner. This blocks, so a worker runs it."""

import logging
from dataclasses import dataclass, replace

from tercet_engine.errors import InvalidRequestError, LoadError, one_line
from tercet_engine.machine import available_cores
from tercet_engine.models.checkpoint import Checkpoint
from tercet_engine.models.llama import load_decoder, read_architecture
from tercet_engine.models.stand_ins import STAND_IN_TEMPLATE, RandomWeights, stand_in_tokenizer
from tercet_engine.models.weights import Weights
from tercet_engine.plan import Runner
from tercet_engine.prompts import ModelText
from tercet_engine.runner import ModelRunner
from tercet_engine.sampling import model_defaults
from tercet_engine.scheduler import Scheduler
from tercet_engine.sizing import cache_blocks, estimated_room, measured_room
from tercet_engine.tokenizer import Tokenizer
from tercet_kernels.interface import BLOCK_SIZE, BackendError, Capacity
from tercet_kernels.selection import choose_backend

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    text: ModelText
    scheduler: Scheduler
    runner: Runner
    backend: str
    asynchronous: bool
    max_running: int


def load_model(
    model: str,
    *,
    backend_name: str,
    device: str,
    dtype: str,
    threads: int | None,
    max_context: int | None,
    kv_cache_tokens: int | None,
    max_running: int | None,
    step_tokens: int | None,
    chat_template: str | None,
    random_weights: bool,
    bits: int | None,
    speculate: bool,
) -> LoadedModel:
    """Everything that can be refused is checked before the weights are downloaded."""
    checkpoint = Checkpoint(model, config_only=random_weights)
    architecture = read_architecture(checkpoint.config)
    stored_dtype = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    try:
        backend = choose_backend(
            backend_name, device, dtype, stored_dtype, threads or available_cores()
        )
    except BackendError as error:
        raise LoadError(str(error)) from error
    room = estimated_room(architecture, backend, bits)
    blocks = cache_blocks(architecture, backend, room, kv_cache_tokens)
    limits = (architecture.max_positions, max_context, kv_cache_tokens)
    context = min(limit for limit in limits if limit)
    text = _model_text(checkpoint, chat_template, architecture.vocabulary, context)

    on_cpu = backend.device.type == "cpu"
    max_running = max_running or (64 if on_cpu else 256)
    step_tokens = step_tokens or max(256 if on_cpu else 2048, 2 * max_running)
    draft_rows = min(8 if on_cpu else 32, step_tokens) if speculate else 0
    capacity = Capacity(step_tokens, max(max_running, draft_rows), context)
    weights = (
        RandomWeights(backend.device) if random_weights else Weights(checkpoint.weight_files())
    )
    try:
        decoder = load_decoder(architecture, weights, backend, context, bits)
        if not on_cpu:
            room = measured_room(decoder, backend, capacity)
            blocks = cache_blocks(architecture, backend, room, kv_cache_tokens)
        runner = ModelRunner(decoder, backend, blocks, capacity)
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
        ),
        runner=runner,
        backend=backend.name,
        asynchronous=backend.asynchronous,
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
    return ModelText(tokenizer, vocabulary, context, end_tokens, defaults)
