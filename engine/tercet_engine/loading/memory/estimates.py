"""The memory that a model will need, worked out with no device and no download of weights."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from tercet_engine.checkpoints import hub
from tercet_engine.checkpoints.checkpoint import Checkpoint, OnlyGgufError
from tercet_engine.checkpoints.sentence_modules import is_encoder
from tercet_engine.checkpoints.sources import (
    AnyCheckpoint,
    absolute_name,
    is_local,
    open_checkpoint,
)
from tercet_engine.checkpoints.whisper import is_whisper
from tercet_engine.loading.backends import wants_gpu, will_compress
from tercet_engine.loading.encoder_weights import encoder_bytes
from tercet_engine.loading.memory.amounts import Estimate, device_id
from tercet_engine.loading.memory.budget import overhead
from tercet_engine.loading.memory.footprint import footprint_of
from tercet_engine.loading.memory.sizing import MAX_DRAFT_CONTEXT, blocks_for, least_tokens
from tercet_engine.loading.spec import ModelDescription
from tercet_engine.loading.speech_weights import speech_bytes
from tercet_engine.models.architecture import Architecture
from tercet_engine.models.shard import Shard
from tercet_engine.types.errors import CancelCheck, LoadError
from tercet_engine.types.options import EngineOptions
from tercet_kernels.caches import CacheSpec, KVSpec
from tercet_kernels.reference.backend import ReferenceBackend

Describe = Callable[[str, AnyCheckpoint, EngineOptions], ModelDescription]

# Its step is how far a draft model may catch up before each step of the model.
_DRAFT_SIZES = {"max_running": 64, "step_tokens": 512}


def estimate(
    model: str, options: EngineOptions, check: CancelCheck, describe: Describe
) -> Estimate:
    """Weights that only a download could measure are given a share, as a cache is."""
    if options.ray:  # it has not been placed yet
        return Estimate()
    checkpoint, ranks = _open_without_download(model, options, check), options.tp
    if checkpoint is None:
        size, shares = 0, True
    elif is_whisper(checkpoint):
        ranks, shares = 1, True
        size = speech_bytes(checkpoint, options) if checkpoint.has_weights_on_disk() else 0
    elif is_encoder(checkpoint):
        ranks, shares = 1, not checkpoint.has_weights_on_disk()
        size = 0 if shares else encoder_bytes(checkpoint, options)
    else:
        size = _generator_bytes(model, checkpoint, options, describe)
        shares = not options.kv_cache_tokens
    ranks *= options.replicas or 1
    first_gpu, on_gpu = int(options.device.partition(":")[2] or 0), wants_gpu(options)
    devices = [device_id(f"cuda:{first_gpu + rank}" if on_gpu else "cpu") for rank in range(ranks)]
    least = overhead(ranks if options.has_workers else 0)
    for device in devices:
        least[device] += size
    return Estimate(least, devices if shares else ())


def draft_options(options: EngineOptions) -> EngineOptions:
    """Those of a model's `--draft-model`. On `cpu` it takes int8, which changes no reply."""
    unset = dict.fromkeys(["draft_model", "revision", "lora", "mmproj"])
    alone = {"speculate": "off", "tp": 1, "kv_disk_bytes": 0, **_DRAFT_SIZES}
    quantize = options.quantize or ("int8" if will_compress(options) else None)
    return options.model_copy(update={**unset, **alone, "quantize": quantize})


def _generator_bytes(
    model: str,
    checkpoint: AnyCheckpoint,
    options: EngineOptions,
    describe: Describe,
    *,
    is_draft: bool = False,
) -> int:
    """In each rank, with its smallest KV cache and its draft model."""
    arch, _, _, tower = describe(absolute_name(model), checkpoint, options)
    dtype = options.dtype
    if dtype == "auto" and not isinstance(arch, Architecture):
        dtype = arch.default_dtype
    stand_in = ReferenceBackend(
        torch.device("cpu"), torch.float32 if dtype == "float32" else torch.bfloat16
    )
    specs: Sequence[CacheSpec]
    if isinstance(arch, Architecture):
        footprint = footprint_of(arch, checkpoint, Shard(0, options.tp))
        size = footprint.weight_bytes(
            stand_in.dtype, options.weight_bits, compresses=will_compress(options)
        )
        specs = footprint.cache_specs
    else:
        size, specs = arch.weight_bytes(stand_in.dtype), _usual_cache(arch.config.get_text_config())
    size += tower.weight_bytes(stand_in) if tower else 0
    if draft := options.draft_model:
        its = draft_options(options)
        if files := _open_without_download(draft, its, checkpoint.check_cancelled):
            size += _generator_bytes(draft, files, its, describe, is_draft=True)
    tokens = options.kv_cache_tokens
    context = min(filter(None, [arch.max_positions, options.max_context, tokens]))
    tokens = min(context, MAX_DRAFT_CONTEXT) if is_draft else tokens
    if options.kv_cache_dtype != "auto":  # a byte for a value, and at most four more for a head
        specs = [
            replace(s, head_dim=s.head_dim // 2 + 2) if type(s) is KVSpec else s for s in specs
        ]
    layout = stand_in.cache_layout(specs)
    return size + blocks_for(layout, least_tokens(tokens, context)) * layout.block_bytes


def _usual_cache(config: Any) -> list[KVSpec]:
    """A model on transformers' modules shows its cache's true shape only once it runs."""
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return [KVSpec(kv_heads, head_dim)] * int(config.num_hidden_layers)


def _open_without_download(
    model: str, options: EngineOptions, check: CancelCheck
) -> "AnyCheckpoint | None":
    """None for GGUF files that are not cached, as their config is in the same file."""
    if is_local(model):
        return open_checkpoint(model, options, check)
    repository, colon, tag = model.partition(":")
    if not tag:
        with suppress(OnlyGgufError):
            return Checkpoint(model, options, check)
    if folder := hub.cached_folder(repository, options.revision):
        with suppress(LoadError):
            local = options.model_copy(update={"revision": None})
            return open_checkpoint(f"{folder}{colon}{tag}", local, check)
    return None
