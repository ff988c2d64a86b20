"""Reads all of a model but its weights, and sets up its scheduler and runner. This blocks."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from tercet_engine.embedding.encoder import EncoderRunner
from tercet_engine.embedding.inputs import EmbeddingInputs
from tercet_engine.embedding.scheduler import EmbeddingScheduler
from tercet_engine.grammar.matchers import GrammarMatchers
from tercet_engine.inputs.prompts import ModelText
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.loading.embedder import EncoderFacts, EncoderRecipe, embedding_text
from tercet_engine.loading.generator import GeneratorRecipe, MemoryProfile
from tercet_engine.loading.inputs import read_text
from tercet_engine.loading.machine import available_cores
from tercet_engine.loading.placement import LoadSpec, Placement
from tercet_engine.models.architecture import Architecture
from tercet_engine.models.checkpoint import Checkpoint
from tercet_engine.models.fallback import FallbackArchitecture
from tercet_engine.models.families import has_family, read_architecture
from tercet_engine.models.shard import check_size
from tercet_engine.runtime.device import Device
from tercet_engine.runtime.runner import ModelRunner
from tercet_engine.scheduler.ngram import NgramDrafter
from tercet_engine.scheduler.scheduler import Scheduler
from tercet_engine.scheduler.speculation import Speculation
from tercet_engine.types.errors import LoadError
from tercet_engine.types.options import Options
from tercet_engine.types.plan import Runner
from tercet_engine.vision.encoder import ImageEncoder
from tercet_engine.vision.towers import find_tower
from tercet_kernels.interface import BLOCK_SIZE

logger = logging.getLogger(__name__)

_MASK_THREADS = 8


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    text: ModelText | EmbeddingInputs
    scheduler: Scheduler | EmbeddingScheduler
    runner: Runner
    backend: str
    overlap: bool
    max_running: int


class Prepared(NamedTuple):
    recipe: LoadSpec
    ranks: int
    assemble: Callable[[Any, Any], LoadedModel]
    """Takes the facts that the recipe's `LoadedWeights` measured, and what it started."""

    def load_here(self) -> LoadedModel:
        resident = self.recipe.load(Placement())
        facts = resident.measure()
        return self.assemble(facts, resident.start(facts))


def prepare(model: str, options: Options) -> Prepared:
    """It touches no device, and downloads no weights."""
    checkpoint = Checkpoint(model, config_only=options.random_weights)
    # A worker may have another working directory.
    options = replace(options, lora={name: _anchored(at) for name, at in options.lora.items()})
    return (_embedder if checkpoint.embeds else _generator)(_anchored(model), checkpoint, options)


def _anchored(source: str) -> str:
    return str(folder.absolute()) if (folder := Path(source).expanduser()).is_dir() else source


def _for_our_decoder(options: Options) -> list[str]:
    """The flags that were given, and that no other model can follow."""
    wishes = {
        "--lora": options.lora,
        "--random-weights": options.random_weights,
        "--quantize": options.bits,
        f"--backend {options.backend}": options.backend not in ("auto", "reference"),
        "--tp": options.ranks > 1,
    }
    return list(filter(wishes.get, wishes))


def _refusal(flag: str, kind: str) -> LoadError:
    return LoadError(f"{flag} is not supported for {kind}, which runs on transformers' modules")


def _embedder(model: str, checkpoint: Checkpoint, options: Options) -> Prepared:
    for flag in _for_our_decoder(options):
        if flag in ("--lora", "--random-weights"):
            raise _refusal(flag, "an embedding model")
        # The rest are for speed, and are meant for a chat model that is served beside it.
        logger.warning("%s does not apply to an embedding model", flag)
    tokenizer = Tokenizer(checkpoint.folder)

    def assemble(facts: EncoderFacts, encoder: Device) -> LoadedModel:
        return LoadedModel(
            text=embedding_text(checkpoint, tokenizer, facts, options.max_context),
            scheduler=EmbeddingScheduler(facts.step_tokens),
            runner=EncoderRunner(encoder),
            backend=facts.backend,
            overlap=False,
            max_running=facts.max_running,
        )

    return Prepared(EncoderRecipe(model, options), 1, assemble)


def _generator(model: str, checkpoint: Checkpoint, options: Options) -> Prepared:
    shape: Architecture | FallbackArchitecture
    tower, settings = find_tower(checkpoint), checkpoint.config
    if tower:
        outer = {key: settings[key] for key in ["quantization_config"] if key in settings}
        settings = {**tower.text_settings, **outer}
    if tower or has_family(settings):
        check_size(shape := read_architecture(settings), options.ranks)
    else:
        shape = FallbackArchitecture(settings)
        for flag in _for_our_decoder(options):
            raise _refusal(flag, f"this {shape.kind} model")
    limits = (shape.max_positions, options.max_context, options.kv_cache_tokens)
    context = min(limit for limit in limits if limit)
    text = read_text(checkpoint, options.chat_template, shape.vocabulary, context, tower)

    def assemble(facts: MemoryProfile, device: Device) -> LoadedModel:
        threads = min(options.threads or available_cores(), _MASK_THREADS)
        matchers = (
            GrammarMatchers(text.grammar_vocabulary, threads) if text.grammar_vocabulary else None
        )
        return LoadedModel(
            text=replace(
                text,
                context=min(context, facts.blocks * BLOCK_SIZE),
                image_encoder=ImageEncoder(tower, text.tokenizer, device.run_vision_stage)
                if tower
                else None,
            ),
            scheduler=Scheduler(
                blocks=facts.blocks,
                block_size=BLOCK_SIZE,
                step_tokens=facts.capacity.rows,
                max_running=facts.max_running,
                logit_rows=facts.capacity.spans,
                speculation=Speculation(
                    facts.draft_rows, lambda request: NgramDrafter(request.prompt)
                )
                if facts.draft_rows
                else None,
            ),
            runner=ModelRunner(device, matchers),
            backend=facts.backend,
            overlap=facts.asynchronous if options.overlap is None else options.overlap,
            max_running=facts.max_running,
        )

    recipe = GeneratorRecipe(model, options, shape, tower is not None, context)
    return Prepared(recipe, options.ranks, assemble)
