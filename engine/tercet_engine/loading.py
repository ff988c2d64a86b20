"""Loads a model and sizes its KV cache. This blocks, so it runs in a worker thread."""

import logging
from dataclasses import dataclass

import torch

from tercet_engine.errors import InvalidRequestError, LoadError, one_line
from tercet_engine.machine import available_cores, available_memory
from tercet_engine.models.checkpoint import Checkpoint
from tercet_engine.models.decoder import Architecture
from tercet_engine.models.llama import load_decoder, read_architecture
from tercet_engine.models.weights import Weights
from tercet_engine.plan import Runner
from tercet_engine.prompts import ModelText
from tercet_engine.runner import ModelRunner
from tercet_engine.sampling import model_defaults
from tercet_engine.scheduler import Scheduler
from tercet_engine.tokenizer import Tokenizer
from tercet_kernels.interface import BLOCK_SIZE, Backend, BackendError
from tercet_kernels.selection import choose_backend

logger = logging.getLogger(__name__)

_CPU_CACHE_BYTES = 4 * 2**30
_MAX_DEFAULT_CACHE_TOKENS = 2**20  # a tiny model would get tens of millions
_WORKING_BYTES = 256 * 2**20  # activations, and a matrix on its way in


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    text: ModelText
    scheduler: Scheduler
    runner: Runner
    backend: str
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
) -> LoadedModel:
    """Everything that can be refused is checked before the weights are downloaded."""
    checkpoint = Checkpoint(model)
    architecture = read_architecture(checkpoint.config)
    stored_dtype = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    try:
        backend = choose_backend(
            backend_name, device, dtype, stored_dtype, threads or available_cores()
        )
    except BackendError as error:
        raise LoadError(str(error)) from error
    blocks = _cache_blocks(architecture, backend, kv_cache_tokens)
    cache_tokens = kv_cache_tokens or blocks * BLOCK_SIZE
    context = min(architecture.max_positions, cache_tokens, max_context or cache_tokens)
    text = _model_text(checkpoint, chat_template, architecture.vocabulary, context)

    on_cpu = backend.device.type == "cpu"
    max_running = max_running or (64 if on_cpu else 256)
    step_tokens = step_tokens or max(256 if on_cpu else 2048, 2 * max_running)
    weights = Weights(checkpoint.weight_files())
    try:
        decoder = load_decoder(architecture, weights, backend, context)
        runner = ModelRunner(
            decoder, backend, blocks=blocks, step_tokens=step_tokens, max_running=max_running
        )
    except (BackendError, MemoryError, OSError, RuntimeError) as error:
        raise LoadError(f"cannot set up the model on {backend.name}: {one_line(error)}") from error
    return LoadedModel(
        text=text,
        scheduler=Scheduler(
            blocks=blocks, block_size=BLOCK_SIZE, step_tokens=step_tokens, max_running=max_running
        ),
        runner=runner,
        backend=backend.name,
        max_running=max_running,
    )


def _cache_blocks(architecture: Architecture, backend: Backend, wanted_tokens: int | None) -> int:
    on_cpu = backend.device.type == "cpu"
    free = available_memory() if on_cpu else torch.cuda.mem_get_info(backend.device)[0]
    model_bytes = architecture.parameters * backend.dtype.itemsize + _WORKING_BYTES
    block_bytes = sum(map(backend.block_bytes, architecture.cache_shapes))
    room = free - model_bytes
    if room < 2 * block_bytes:
        raise LoadError(
            f"not enough memory: the model needs {_gib(model_bytes)} and a KV cache, "
            f"and {_gib(free)} is free"
        )
    if wanted_tokens is None:
        share = min(room // 2, _CPU_CACHE_BYTES) if on_cpu else room * 3 // 4
        return min(share // block_bytes, _MAX_DEFAULT_CACHE_TOKENS // BLOCK_SIZE)
    blocks = -(-wanted_tokens // BLOCK_SIZE)
    if blocks * block_bytes > room:
        raise LoadError(
            f"not enough memory: a KV cache of {wanted_tokens} tokens needs "
            f"{_gib(blocks * block_bytes)}, and {_gib(room)} is free beside the model; "
            f"set --kv-cache-tokens to at most {room // block_bytes * BLOCK_SIZE}"
        )
    return blocks


def _model_text(
    checkpoint: Checkpoint, chat_template: str | None, vocabulary: int, context: int
) -> ModelText:
    tokenizer = Tokenizer(checkpoint.folder, chat_template)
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


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
