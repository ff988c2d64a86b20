"""Reads a generating model's architecture and tokenizer. This imports much of transformers."""

from collections.abc import Mapping
from typing import Any

from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.checkpoints.configs import check_generator
from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.checkpoints.weights.dummy_weights import DUMMY_TEMPLATE, dummy_tokenizer
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.loading.memory.footprint import check_tp_size
from tercet_engine.loading.spec import ModelDescription
from tercet_engine.models.architecture import Architecture
from tercet_engine.models.fallback import FallbackArchitecture
from tercet_engine.models.families.registry import find_architecture, read_architecture
from tercet_engine.types.errors import LoadError, as_load_error
from tercet_engine.vision.towers import find_tower


def describe(checkpoint: AnyCheckpoint, tp: int) -> ModelDescription:
    if not isinstance(checkpoint, Checkpoint):
        ours = _gguf_architecture(checkpoint.config, tp)
        return ModelDescription(
            ours, Tokenizer(*checkpoint.tokenizer()), None, find_tower(checkpoint)
        )
    check_generator(config := checkpoint.config)
    tower = find_tower(checkpoint)
    with as_load_error("config.json is not valid"):
        if found := read_architecture(config) if tower else find_architecture(config):
            check_tp_size(found, tp)
    arch = found or FallbackArchitecture(config)
    if not checkpoint.has_tokenizer:
        return ModelDescription(arch, Tokenizer(dummy_tokenizer(arch.vocabulary)), DUMMY_TEMPLATE)
    tokenizer = Tokenizer(checkpoint.folder)
    # A vision model's template may be stored with its image processor, and sometimes only there.
    looks_there = tower or not tokenizer.chat_templates
    template = checkpoint.read("chat_template.json").get("chat_template") if looks_there else None
    return ModelDescription(arch, tokenizer, template, tower)


def _gguf_architecture(config: Mapping[str, Any], tp: int) -> Architecture:
    """The families' errors speak of the `config.json` that the metadata was restated as."""
    try:
        with as_load_error("config.json is not valid"):
            check_tp_size(arch := read_architecture(config), tp)
    except LoadError as error:
        raise LoadError(str(error).replace("config.json", "the GGUF metadata")) from error
    return arch
