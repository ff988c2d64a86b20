"""Loads `--draft-model`, in this process and on the model's device."""

from dataclasses import replace

from tercet_engine.checkpoints.sentence_modules import is_encoder
from tercet_engine.checkpoints.sources import absolute_name, open_checkpoint
from tercet_engine.disk_cache.description_cache import read_description
from tercet_engine.disk_cache.weight_cache import load_with_cache
from tercet_engine.loading.memory.amounts import gib
from tercet_engine.loading.memory.estimates import estimate
from tercet_engine.loading.memory.sizing import MAX_DRAFT_CONTEXT
from tercet_engine.loading.spec import DraftMemory, LoadSpec, ModelDescription, Placement
from tercet_engine.models.architecture import Architecture
from tercet_engine.speculation.draft_model import DraftModel
from tercet_engine.types.errors import CancelCheck, LoadError, NotEnoughMemoryError

_MAX_REPLIES = 32
_STEP_TOKENS = 512  # how far the draft model may catch up before each step of the model


class DraftLoader:
    """It checks the draft model's configs against the model's, before any weight is downloaded."""

    def __init__(self, target: LoadSpec, its: ModelDescription, check: CancelCheck) -> None:
        given, name = target.options, str(target.options.draft_model)
        if given.has_workers:
            raise LoadError("--draft-model is not supported with --tp, --isolate or --ray")
        if given.speculate != "off":
            raise LoadError("--draft-model and --speculate are alternatives: give only one")
        unset = dict.fromkeys(["draft_model", "revision", "lora"]) | {"kv_disk_bytes": 0}
        sizes = {"max_running": _MAX_REPLIES, "step_tokens": _STEP_TOKENS}
        options = given.model_copy(update=unset | sizes)
        try:
            self._checkpoint = checkpoint = open_checkpoint(name, options, check)
            if is_encoder(checkpoint):
                raise LoadError("it does not generate text")
            arch, tokenizer, _, _ = read_description(absolute_name(name), checkpoint, options)
            if not isinstance(arch, Architecture):
                raise LoadError(f"a {arch.kind} model does not run on our own kernels")
            # Added tokens may differ, as between a base model and its fine-tune.
            ours, theirs = (each.fast.get_vocab(False) for each in (tokenizer, its.tokenizer))
            if ours != theirs:
                raise LoadError(f"its vocabulary is not that of {target.model}")
        except LoadError as error:
            raise LoadError(f"--draft-model {name}: {error}") from error
        context = min(target.context, arch.max_positions, MAX_DRAFT_CONTEXT)
        options = options.model_copy(update={"kv_cache_tokens": context})
        arch = replace(arch, needs_all_logits=True)
        self._spec = LoadSpec(absolute_name(name), options, arch, context)
        self._vocabulary = min(arch.vocabulary, its.architecture.vocabulary)

    def load_for(self, target: LoadSpec) -> tuple[DraftModel, LoadSpec]:
        """Also returns the target's spec, with the memory that the draft model has taken."""
        spec = self._spec._replace(reserved=target.reserved)
        try:
            weights = load_with_cache(spec, Placement(), self._checkpoint)
            device = weights.start(profile := weights.profile())
        except NotEnoughMemoryError as error:
            # Or other models might be unloaded for a draft whose target could then not fit.
            alone = target.options.model_copy(update={"draft_model": None})
            check = self._checkpoint.check_cancelled
            its = estimate(target.model, alone, check, read_description).least[error.device]
            problem = f"--draft-model {spec.model}: {error}; its target then needs {gib(its)}"
            raise NotEnoughMemoryError(problem, error.device, error.shortfall + its) from error
        except LoadError as error:
            raise LoadError(f"--draft-model {spec.model}: {error}") from error
        rows, groups = profile.capacity.rows, profile.groups
        draft = DraftModel(device, profile.blocks, groups, rows, spec.context, self._vocabulary)
        memory = DraftMemory(profile.weight_bytes, profile.blocks * profile.block_bytes)
        return draft, target._replace(draft=memory)
