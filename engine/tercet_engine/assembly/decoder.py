"""Wires a language model: generation and reranking, drafters, images, and prefixes on disk."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

from tercet_engine.assembly.assembler import Assembled, Assembler, choose_context, log_cap
from tercet_engine.assembly.chats import read_input_processor
from tercet_engine.assembly.drafters import runner_and_speculation
from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.disk_cache.block_transfer import BlockTransfer
from tercet_engine.disk_cache.cache_folder import open_folder
from tercet_engine.disk_cache.description_cache import read_description
from tercet_engine.disk_cache.prefixes import DiskPrefixes
from tercet_engine.distributed.group import RemoteDecoder
from tercet_engine.grammar.matchers import GrammarMatchers
from tercet_engine.inputs.infill import find_layout
from tercet_engine.inputs.processor import InputProcessor
from tercet_engine.loading.machine import available_cores
from tercet_engine.loading.memory.sizing import release_unused_memory
from tercet_engine.loading.spec import LoadSpec, MemoryProfile, Placement
from tercet_engine.models.architecture import Architecture
from tercet_engine.runtime.bridge import Bridge
from tercet_engine.runtime.core import Core
from tercet_engine.runtime.device import Device
from tercet_engine.scheduler.capacity import max_scored_span, max_sequence_length
from tercet_engine.scheduler.prefix_entries import PrefixEntries
from tercet_engine.scheduler.scheduler import Scheduler
from tercet_engine.speculation.draft_loader import draft_spec, load_draft
from tercet_engine.tasks.generation import Generation
from tercet_engine.tasks.reranking import find_judge
from tercet_engine.tasks.task import Task
from tercet_engine.types.errors import LoadError, MtpHeadError
from tercet_engine.types.info import ModelInfo
from tercet_engine.types.options import EngineOptions
from tercet_engine.vision.encoder import ImageEncoder
from tercet_kernels.caches import BLOCK_SIZE

logger = logging.getLogger(__name__)

_MAX_GRAMMAR_THREADS = 8


class DecoderAssembler(Assembler):
    remote_device = RemoteDecoder

    def __init__(self, checkpoint: AnyCheckpoint, spec: LoadSpec) -> None:
        options = spec.options
        arch, _, _, tower = description = read_description(spec.model, checkpoint, options)
        if not isinstance(arch, Architecture) and (flag := _flag_for_our_decoder(options)):
            model = f"this {arch.kind} model, which runs on transformers' modules"
            raise LoadError(f"{flag} is not supported for {model}")
        if options.quantize and isinstance(arch, Architecture) and arch.quantization:
            logger.warning("--quantize applies only to this model's 16-bit and FP8 matrices")
        limits = {
            "the model's own context length": arch.max_positions,
            "--kv-cache-tokens": options.kv_cache_tokens,
        }
        context = choose_context(options.max_context, limits)
        self.spec = spec._replace(
            architecture=arch,
            context=context,
            has_vision_tower=bool(tower),
            image_tokens=tower.bidirectional_tokens if tower else 0,
        )
        self._checkpoint, self._description = checkpoint, description
        self._inputs = read_input_processor(checkpoint, options, description, context)
        self._prefix_folder = open_folder(options, "kv-prefixes", options.kv_disk_bytes)
        self._draft: Device | None = None
        if options.draft_model:
            draft = draft_spec(self.spec, description, checkpoint.check_cancelled)
            self.spec = self.spec._replace(draft=draft)

    def info(self) -> ModelInfo:
        inputs = self._inputs
        return self._info(
            task=Generation.capability,
            context=inputs.context,
            sees=bool(self._description.tower),
            thinks=bool(
                inputs.renderer.format.reasoning or inputs.renderer.format.reasoning_is_irregular
            ),
            fills_in=bool(find_layout(inputs.tokenizer)),
            chat_template=inputs.renderer.template.source,
            samplers=inputs.defaults.samplers,
        )

    def load_in_this_process(self) -> tuple[MemoryProfile, Device]:
        if self.spec.draft:
            check = self._checkpoint.check_cancelled
            self._draft, self.spec = load_draft(self.spec, Placement(), check)
        try:
            return super().load_in_this_process()
        except MtpHeadError as error:
            self.spec = self.spec.without_mtp_head(error)
        release_unused_memory()
        return super().load_in_this_process()

    def assemble(self, profile: MemoryProfile, device: Device) -> Assembled:
        options = self.spec.options
        scheduler = Scheduler(
            blocks=profile.blocks,
            block_size=BLOCK_SIZE,
            step_tokens=profile.capacity.rows - self.spec.image_tokens,
            groups=profile.groups,
            max_running=profile.max_running,
            logit_rows=profile.capacity.spans,
            draft_rows=profile.draft_rows,
            cost_model=profile.cost_model,
        )
        devices = device, device.draft if isinstance(device, RemoteDecoder) else self._draft
        self._draft, matchers = None, _grammar_matchers(self._inputs, options)
        runner, speculation = runner_and_speculation(
            self.spec, profile, scheduler, devices, matchers
        )
        bridge = Bridge(
            scheduler,
            runner,
            step_timeout=options.step_timeout,
            overlap=profile.asynchronous if options.overlap is None else options.overlap,
            speculation=speculation,
        )
        prefixes = None
        if self._prefix_folder:
            prefixes = DiskPrefixes(
                self._prefix_folder,
                bridge,
                BlockTransfer(scheduler.pool, device),
                partial(PrefixEntries, groups=profile.groups, block_size=BLOCK_SIZE),
                profile.block_salts,
                profile.block_bytes * options.tp,
            )
        return Assembled(bridge, prefixes)

    def tasks(self, profile: MemoryProfile, core: Core) -> list[Task[Any, Any]]:
        options, inputs, tower = self.spec.options, self._inputs, self._description.tower
        if tower and not profile.has_vision_tower:
            template = None if inputs.tokenizer.chat_templates else self._description.template
            text_only = self._description._replace(template=template, tower=(tower := None))
            inputs = read_input_processor(self._checkpoint, options, text_only, inputs.context)
        images = ImageEncoder(tower, inputs.tokenizer, core.run_vision_stage) if tower else None
        fitted = partial(
            replace,
            context=self._fitting_context(profile),
            needs_turn_start=bool(profile.groups.state_blocks or any(profile.groups.windows)),
            max_scored_span=max_scored_span(profile.capacity.spans, profile.max_running),
        )
        by_adapter = {
            index: fitted(own, images=images and images.with_tokenizer(own.tokenizer))
            for index, own in inputs.by_adapter.items()
        }
        inputs = fitted(inputs, images=images, by_adapter=by_adapter)
        generation = Generation(open_lease=core.open_lease, inputs=inputs)
        escapes = options.special_tokens != "parse"
        judge = find_judge(inputs, self._checkpoint.config, core.leases.lease, escapes=escapes)
        return [generation, judge] if judge else [generation]

    def _fitting_context(self, profile: MemoryProfile) -> int:
        rows, context = profile.capacity.rows, self.spec.context
        fitting = max_sequence_length(profile.groups, profile.blocks, BLOCK_SIZE, rows) or context
        if fitting < context:
            cause = "the KV cache, whose size --kv-cache-tokens sets"
            log_cap(self.spec.options.max_context, fitting, cause)
        return min(fitting, context)


def _grammar_matchers(inputs: InputProcessor, options: EngineOptions) -> GrammarMatchers | None:
    threads = min(options.threads or available_cores(), _MAX_GRAMMAR_THREADS)
    # The compilers' vocabularies are all of one size, which is all that the masks need.
    compilers = (each.compiler for each in (inputs, *inputs.by_adapter.values()))
    return next((GrammarMatchers(c.vocabulary, threads) for c in compilers if c), None)


def _flag_for_our_decoder(options: EngineOptions) -> str | None:
    """A flag that was given, and that a model on transformers' modules cannot follow."""
    flags = {
        "--lora": options.lora,
        "--random-weights": options.random_weights,
        "--quantize": options.quantize,
        f"--backend {options.backend}": options.backend not in ("auto", "reference"),
        "--tp": options.tp > 1,
        "--speculate mtp": options.speculate == "mtp",
    }
    return next(filter(flags.get, flags), None)
