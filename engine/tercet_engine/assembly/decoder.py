"""Loading, from start to end:

1. `read_model` reads the configs and the tokenizer, and gives a `ModelLoader` with a `LoadSpec`.
2. `load_weights` puts that spec on a device, here or in each worker, and gets a `MemoryProfile`.
3. `ModelLoader.assemble` builds the scheduler and the runner for that profile and device.
"""

import logging
import os
from dataclasses import replace
from functools import partial

from tercet_engine.assembly.assembler import (
    Assembled,
    ModelLoader,
    flags_for_our_decoder,
    unsupported_flag,
)
from tercet_engine.assembly.chats import read_input_processor
from tercet_engine.assembly.context import choose_context, log_cap
from tercet_engine.assembly.encoder import EncoderLoader, is_encoder
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.checkpoints.sources import AnyCheckpoint, absolute_name, open_checkpoint
from tercet_engine.disk_cache.block_transfer import BlockTransfer
from tercet_engine.disk_cache.cache_folder import CacheFolder
from tercet_engine.disk_cache.description_cache import read_description
from tercet_engine.disk_cache.prefixes import DiskPrefixes
from tercet_engine.grammar.matchers import GrammarMatchers
from tercet_engine.loading.machine import available_cores
from tercet_engine.loading.spec import LoadSpec, MemoryProfile
from tercet_engine.models.architecture import Architecture
from tercet_engine.runtime.device import Device
from tercet_engine.runtime.runner import ModelRunner
from tercet_engine.scheduler.capacity import max_sequence_length
from tercet_engine.scheduler.prefix_entries import PrefixEntries
from tercet_engine.scheduler.scheduler import Scheduler
from tercet_engine.scheduler.speculation import Speculation
from tercet_engine.speculation.draft_loader import DraftLoader
from tercet_engine.speculation.draft_model import DraftingRunner, DraftModel
from tercet_engine.tasks.reranking import find_judge
from tercet_engine.types.errors import (
    CancelCheck,
)
from tercet_engine.types.options import EngineOptions
from tercet_engine.types.plan import Runner
from tercet_engine.vision.encoder import ImageEncoder
from tercet_kernels.caches import BLOCK_SIZE

logger = logging.getLogger(__name__)

_MAX_GRAMMAR_THREADS = 8


def read_model(model: str, options: EngineOptions, check_cancelled: CancelCheck) -> ModelLoader:
    """This blocks. It touches no device, and downloads no weights unless they are GGUF, so most
    errors come early."""
    checkpoint = open_checkpoint(model, options, check_cancelled)
    # A worker may have another working directory.
    lora = {name: absolute_name(os.fspath(source)) for name, source in (options.lora or {}).items()}
    paths = {"lora": lora, "cache_dir": options.cache_dir and options.cache_path}
    spec = LoadSpec(absolute_name(model), options.model_copy(update=paths))
    if isinstance(checkpoint, Checkpoint) and is_encoder(checkpoint):
        return EncoderLoader(checkpoint, spec)
    return _GeneratorLoader(checkpoint, spec)


class _GeneratorLoader(ModelLoader):
    def __init__(self, checkpoint: AnyCheckpoint, spec: LoadSpec) -> None:
        options = spec.options
        arch, _, _, tower = description = read_description(spec.model, checkpoint, options)
        if not isinstance(arch, Architecture) and (flags := flags_for_our_decoder(options)):
            raise unsupported_flag(flags[0], f"this {arch.kind} model")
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
        self._prefix_folder = _open_prefix_folder(options)
        self._draft: DraftModel | None = None
        self._draft_loader = None
        if options.draft_model:
            self._draft_loader = DraftLoader(self.spec, description, checkpoint.check_cancelled)

    def load_in_this_process(self) -> tuple[MemoryProfile, Device]:
        if self._draft_loader:  # first, as the model's KV cache takes a share of what is left
            self._draft, self.spec = self._draft_loader.load_for(self.spec)
        return super().load_in_this_process()

    def assemble(self, profile: MemoryProfile, device: Device) -> Assembled:
        options, inputs, tower = self.spec.options, self._inputs, self._description.tower
        if tower and not profile.has_vision_tower:
            template = None if inputs.tokenizer.has_chat_template else self._description.template
            text_only = self._description._replace(template=template, tower=(tower := None))
            inputs = read_input_processor(self._checkpoint, options, text_only, inputs.context)
        threads = min(options.threads or available_cores(), _MAX_GRAMMAR_THREADS)
        # The compilers' vocabularies differ only in their end tokens, which the masks do not need.
        compilers = (each.compiler for each in (inputs, *inputs.by_adapter.values()))
        matchers = next((GrammarMatchers(c.vocabulary, threads) for c in compilers if c), None)
        runner: Runner = ModelRunner(device, matchers)
        speculation = Speculation(profile.draft_rows)
        if self._draft:
            runner = DraftingRunner(runner, self._draft, profile.draft_rows // 2)
            speculation, self._draft = Speculation(profile.draft_rows, runner.drafter), None
        scheduler = Scheduler(
            blocks=profile.blocks,
            block_size=BLOCK_SIZE,
            step_tokens=profile.capacity.rows - self.spec.image_tokens,
            groups=profile.groups,
            max_running=profile.max_running,
            logit_rows=profile.capacity.spans,
            speculation=speculation,
            cost_model=profile.cost_model,
        )
        overlap = profile.asynchronous if options.overlap is None else options.overlap
        bridge = self._bridge(scheduler, runner, overlap)
        images = ImageEncoder(tower, inputs.tokenizer, device, bridge) if tower else None
        fitting = max_sequence_length(
            profile.groups, profile.blocks, BLOCK_SIZE, profile.capacity.rows
        )
        context = min(inputs.context, fitting or inputs.context)
        if context < inputs.context:
            log_cap(options.max_context, context, "the KV cache, whose size --kv-cache-tokens sets")
        sparse = bool(profile.groups.state_blocks or any(profile.groups.windows))
        fitted = partial(replace, context=context, images=images, needs_turn_start=sparse)
        by_adapter = {name: fitted(each) for name, each in inputs.by_adapter.items()}
        inputs = fitted(inputs, by_adapter=by_adapter)
        escapes = options.special_tokens != "parse"
        reranker = find_judge(inputs, self._checkpoint.config, escapes=escapes)
        if self._prefix_folder is None:
            return Assembled(bridge, inputs, reranker=reranker)
        prefixes = DiskPrefixes(
            self._prefix_folder,
            bridge,
            BlockTransfer(scheduler.pool, device),
            partial(PrefixEntries, groups=profile.groups, block_size=BLOCK_SIZE),
            profile.block_salts,
            profile.block_bytes * options.tp,
        )
        return Assembled(bridge, inputs, prefixes, reranker)


def _open_prefix_folder(options: EngineOptions) -> CacheFolder | None:
    if not options.kv_disk_bytes:
        return None
    folder = CacheFolder(options.cache_path / "kv-prefixes", options.kv_disk_bytes)
    return folder if folder.is_usable else None
