"""Builds a generating model's `InputProcessor`, and one for each adapter with its own template."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from tercet_engine.assembly.adapter_chats import read_adapter_chat
from tercet_engine.checkpoints.adapters import adapter_error, adapter_folder
from tercet_engine.checkpoints.generation_config import model_defaults
from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.grammar.compiler import GrammarCompiler
from tercet_engine.grammar.vocabulary import GrammarVocabulary
from tercet_engine.inputs.processor import InputProcessor
from tercet_engine.inputs.renderer import PromptRenderer
from tercet_engine.loading.spec import ModelDescription
from tercet_engine.types.errors import InvalidRequestError, LoadError, as_load_error, one_line
from tercet_engine.types.options import EngineOptions

logger = logging.getLogger(__name__)


def read_input_processor(
    checkpoint: AnyCheckpoint, options: EngineOptions, description: ModelDescription, context: int
) -> InputProcessor:
    arch, tokenizer, _, tower = description
    if tower and tower.token not in tokenizer.added_tokens:
        raise LoadError(f"the tokenizer lacks {tower.token}, which stands for an image")
    compiler_for = cache(partial(_compiler, description))
    chat_fields = partial(_chat_fields, checkpoint.config, options, compiler_for)
    base = InputProcessor(
        vocabulary=arch.vocabulary,
        context=context,
        default_max_tokens=options.default_max_tokens,
        **chat_fields(description, checkpoint.generation_config),
    )
    if options.chat_template is not None:
        return base
    by_adapter = {}
    for index, (name, source) in enumerate((options.lora or {}).items()):
        folder = adapter_folder(name, os.fspath(source), checkpoint.check_cancelled)
        try:
            with as_load_error("its tokenizer's files are not valid"):
                own = read_adapter_chat(folder, description)
            if own:
                logger.info("the adapter %s has its own chat template or end tokens", name)
                generation_config = checkpoint.generation_config | own.generation_config
                # As a copy, it shares the base model's threads and request ids.
                by_adapter[index] = replace(base, **chat_fields(own.description, generation_config))
        except LoadError as error:
            raise adapter_error(name, str(error)) from error
    return replace(base, by_adapter=by_adapter)


def _chat_fields(
    config: Mapping[str, Any],
    options: EngineOptions,
    compiler_for: Callable[[frozenset[int]], GrammarCompiler | None],
    description: ModelDescription,
    generation_config: Mapping[str, Any],
) -> dict[str, Any]:
    """The fields of `InputProcessor` in which an adapter may differ from its base model."""
    arch, tokenizer, template, tower = description
    renderer = PromptRenderer(
        tokenizer,
        template if options.chat_template is None else options.chat_template,
        tower.markers if tower else (),
        chat_format=options.chat_format,
        special_tokens=options.special_tokens,
    )
    renderer.template.check()
    logger.info("chat format: %s", renderer.format.name)
    try:
        defaults = model_defaults(generation_config)
    except InvalidRequestError as error:
        is_legacy = generation_config.items() <= config.items()
        file = "config.json" if is_legacy else "generation_config.json"
        raise LoadError(f"{file}: {error}") from error
    # Fine-tunes often get one of these wrong, so any of them ends a reply.
    sources = [
        tokenizer.eos_token_id,
        [tokenizer.added_tokens[tag] for tag in renderer.format.end_tags],
        config.get("eos_token_id"),
        (config.get("text_config") or {}).get("eos_token_id"),
        generation_config.get("eos_token_id"),
    ]
    end_tokens = frozenset(
        token
        for source in sources
        for token in (source if isinstance(source, list) else [source])
        if isinstance(token, int) and 0 <= token < arch.vocabulary
    )
    names = [f"{tokenizer.decode([token])} ({token})" for token in sorted(end_tokens)]
    logger.info("end tokens: %s", ", ".join(names) or "none")
    return {
        "tokenizer": tokenizer,
        "renderer": renderer,
        "end_tokens": end_tokens,
        "defaults": defaults,
        "compiler": compiler_for(end_tokens),
    }


def _compiler(description: ModelDescription, end_tokens: frozenset[int]) -> GrammarCompiler | None:
    tokenizer, size = description.tokenizer.fast, description.architecture.vocabulary
    try:
        return GrammarCompiler(GrammarVocabulary(tokenizer, size, end_tokens))
    except ValueError as error:
        logger.warning("replies cannot be constrained with this tokenizer: %s", one_line(error))
        return None
