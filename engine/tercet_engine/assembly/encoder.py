"""Wires an encoder, which is an embedder or a reranker."""

import logging
from typing import Any

from tercet_engine.assembly.assembler import Assembled, Assembler, choose_context, on_one_device
from tercet_engine.checkpoints.sentence_modules import SentenceConfig, template_variables
from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.distributed.group import RemoteEncoder
from tercet_engine.inputs.renderer import PromptRenderer
from tercet_engine.inputs.text import TextInputs
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.loading.spec import LoadSpec, MemoryProfile
from tercet_engine.runtime.bridge import Bridge
from tercet_engine.runtime.core import Core
from tercet_engine.runtime.encoder_runner import EncoderDevice, EncoderRunner
from tercet_engine.scheduler.encoder_scheduler import EncoderScheduler
from tercet_engine.tasks.batching import EncoderBatcher
from tercet_engine.tasks.embedding import Embedding
from tercet_engine.tasks.pairs import PairFormat, TokenizerPairs, find_template, qwen3_template
from tercet_engine.tasks.reranking import CrossEncoder
from tercet_engine.tasks.task import Task
from tercet_engine.types.errors import LoadError, as_load_error
from tercet_engine.types.info import ModelInfo

logger = logging.getLogger(__name__)


class EncoderAssembler(Assembler):
    remote_device = RemoteEncoder

    def __init__(self, checkpoint: AnyCheckpoint, spec: LoadSpec) -> None:
        options = spec.options
        with as_load_error("cannot read the sentence-transformers modules"):
            self._saved = saved = SentenceConfig(checkpoint)
        kind = "a reranker" if saved.is_reranker else "an embedding model"
        if options.lora or options.random_weights:
            flag = "--lora" if options.lora else "--random-weights"
            raise LoadError(f"{flag} is not supported for {kind}")
        # These only affect speed, and may be meant for another served model.
        unused = {
            "--quantize": options.quantize,
            "--tp": options.tp > 1,
            "--draft-model": options.draft_model,
        }
        for flag in filter(unused.get, unused):
            logger.warning("%s does not apply to %s", flag, kind)
        if saved.task == "sequence-classification":
            _check_one_label(checkpoint.config)
        self.spec = spec._replace(options=on_one_device(options))
        self._checkpoint = checkpoint
        self._tokenizer = Tokenizer(*checkpoint.tokenizer())
        self._renderer = PromptRenderer(self._tokenizer)
        self._escapes = options.special_tokens != "parse"
        self._template = self._find_template() if saved.is_reranker else None

    def info(self) -> ModelInfo:
        stated = self._saved.transformer.get("max_seq_length") or self._tokenizer.max_length
        limits = stated, self._checkpoint.config.get("max_position_embeddings")
        context = min(filter(None, [*limits, self.spec.options.max_context]), default=0)
        task = CrossEncoder.capability if self._saved.is_reranker else Embedding.capability
        return self._info(task=task, context=context)

    def assemble(self, profile: MemoryProfile, device: EncoderDevice) -> Assembled:
        scheduler, timeout = EncoderScheduler(profile.capacity.rows), self.spec.options.step_timeout
        return Assembled(Bridge(scheduler, EncoderRunner(device), step_timeout=timeout))

    def tasks(self, profile: MemoryProfile, core: Core) -> list[Task[Any, Any]]:
        shape, saved = profile.embedding, self._saved
        assert shape is not None
        lower_case = bool(saved.transformer.get("do_lower_case"))
        stated = saved.transformer.get("max_seq_length") or self._tokenizer.max_length
        limits = {
            "the model's max_seq_length": stated,
            "the model's positions": shape.max_positions,
        }
        options, rows = self.spec.options, profile.capacity.rows
        inputs = TextInputs(
            tokenizer=self._tokenizer,
            renderer=self._renderer,
            vocabulary=shape.vocabulary,
            context=choose_context(options.max_context, limits),
        )
        batcher = EncoderBatcher(rows, profile.max_running)
        common: dict[str, Any] = {
            "inputs": inputs,
            "open_lease": core.open_lease,
            "batcher": batcher,
        }
        if saved.is_reranker:
            if shape.dimensions != 1:
                raise LoadError(f"a reranker must give one score, and this has {shape.dimensions}")
            pairs = self._template or self._tokenizer_pairs(shape.token_types, lower_case)
            return [CrossEncoder(pairs=pairs, **common)]
        embedding = Embedding(
            dimensions=shape.dimensions,
            normalized=shape.normalized,
            prompts=saved.prompts,
            include_prompt=saved.include_prompt,
            lower_case=lower_case,
            truncates=options.truncate_inputs,
            **common,
        )
        return [embedding]

    def _find_template(self) -> PairFormat | None:
        """None if the tokenizer is to join the query and the document."""
        tokenizer, saved = self._tokenizer, self._saved
        modalities = saved.transformer.get("modality_config")
        given, sources = self.spec.options.chat_template, list[str | None]()
        # As in sentence-transformers, a checkpoint that lists no modalities has them inferred.
        takes_messages = "message" in modalities if modalities else tokenizer.chat_templates
        if takes_messages:
            sources.append(self._renderer.template.source)
        if takes_messages or (saved.task == "text-generation" and not modalities):
            sources.append(qwen3_template(tokenizer, self._checkpoint.config))
        template = find_template(
            tokenizer,
            [given] if given else sources,
            saved.prompts.default,
            template_variables(saved.transformer),
            escapes=self._escapes,
        )
        needs_one = takes_messages and (modalities or saved.task == "text-generation")
        if not template and (given or needs_one):
            raise LoadError(
                "this reranker's chat template does not write out the roles query and document; "
                "give it one that does with --chat-template"
            )
        if template and saved.transformer.get("do_lower_case"):
            raise LoadError("do_lower_case is not supported for a reranker with a chat template")
        return template

    def _tokenizer_pairs(self, token_types: int, lower_case: bool) -> PairFormat:
        has_types = bool(token_types) and self._tokenizer.gives_token_types
        with as_load_error("the tokenizer cannot join a query and a document"):
            pairs = TokenizerPairs(
                self._tokenizer,
                self._saved.prompts.default,
                lower_case=lower_case,
                has_types=has_types,
                escapes=self._escapes,
            )
        if has_types and max(pairs.types) >= token_types:
            raise LoadError(
                f"the tokenizer gives the token type id {max(pairs.types)}, "
                f"but type_vocab_size in config.json is {token_types}"
            )
        return pairs


def _check_one_label(settings: dict[str, Any]) -> None:
    from tercet_engine.checkpoints.configs import read_config

    if (labels := read_config(settings).num_labels) != 1:
        raise LoadError(
            f"the architecture {settings['architectures']} is a classifier with {labels} labels, "
            "and only one with a single label can be served, as a reranker"
        )
