"""Builds a generating model's `InputProcessor`, and one for each adapter with its own template."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import tokenizers

from tercet_engine.assembly.adapter_chats import AdapterChat, read_adapter_chat
from tercet_engine.checkpoints.adapters import Adapter, adapter_error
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
    chats = _adapter_chats(checkpoint, options, description)
    # A step's logits, and so every grammar's masks, are as wide as the largest vocabulary.
    width = max(
        [arch.vocabulary, *(own.description.architecture.vocabulary for own in chats.values())]
    )
    chat_fields = partial(_chat_fields, checkpoint, options, cache(partial(_compiler, width)))
    base = InputProcessor(
        context=context,
        default_max_tokens=options.defaults.max_tokens or options.default_max_tokens,
        **chat_fields(description, checkpoint.generation_config),
    )
    by_adapter = {}
    for index, name in enumerate(options.lora or ()):
        if own := chats.get(name):
            logger.info("the adapter %s has its own chat template, end tokens or vocabulary", name)
            generation_config = checkpoint.generation_config | own.generation_config
            with _blaming(name):
                # As a copy, it shares the base model's threads and request ids.
                by_adapter[index] = replace(base, **chat_fields(own.description, generation_config))
    return replace(base, by_adapter=by_adapter)


def _adapter_chats(
    checkpoint: AnyCheckpoint, options: EngineOptions, base: ModelDescription
) -> dict[str, AdapterChat]:
    chats = {}
    for name, source in (options.lora or {}).items():
        adapter = Adapter(name, os.fspath(source), checkpoint.check_cancelled)
        with _blaming(name), as_load_error("its tokenizer's files are not valid"):
            if own := read_adapter_chat(
                adapter, base, keeps_chats=options.chat_template is not None
            ):
                chats[name] = own
    return chats


@contextmanager
def _blaming(adapter: str) -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        raise adapter_error(adapter, str(error)) from error


def _chat_fields(
    checkpoint: AnyCheckpoint,
    options: EngineOptions,
    compiler_for: Callable[[tokenizers.Tokenizer, frozenset[int]], GrammarCompiler | None],
    description: ModelDescription,
    generation_config: Mapping[str, Any],
) -> dict[str, Any]:
    """The fields of `InputProcessor` in which an adapter may differ from its base model."""
    (arch, tokenizer, template, tower), config = description, checkpoint.config
    renderer = PromptRenderer(
        tokenizer,
        template if options.chat_template is None else options.chat_template,
        tower.markers if tower else (),
        chat_format=options.chat_format,
        special_tokens=options.special_tokens,
        first_messages=checkpoint.first_messages,
        template_kwargs=options.defaults.template_kwargs,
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
        "vocabulary": arch.vocabulary,
        "renderer": renderer,
        "end_tokens": end_tokens,
        "defaults": defaults.overridden_by(options.defaults),
        "compiler": compiler_for(tokenizer.fast, end_tokens),
    }


def _compiler(
    size: int, tokenizer: tokenizers.Tokenizer, end_tokens: frozenset[int]
) -> GrammarCompiler | None:
    try:
        return GrammarCompiler(GrammarVocabulary(tokenizer, size, end_tokens))
    except ValueError as error:
        logger.warning("replies cannot be constrained with this tokenizer: %s", one_line(error))
        return None
