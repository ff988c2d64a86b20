"""Loads `--draft-model` whole, beside the model or its first shard."""

from tercet_engine.checkpoints.sentence_modules import is_encoder
from tercet_engine.checkpoints.sources import absolute_name, open_checkpoint
from tercet_engine.disk_cache.description_cache import read_description
from tercet_engine.disk_cache.weight_cache import load_with_cache
from tercet_engine.loading.memory.amounts import gib
from tercet_engine.loading.memory.estimates import draft_options, estimate
from tercet_engine.loading.memory.sizing import MAX_DRAFT_CONTEXT
from tercet_engine.loading.spec import LoadSpec, ModelDescription, Placement
from tercet_engine.models.architecture import Architecture
from tercet_engine.runtime.device import Device
from tercet_engine.types.errors import CancelCheck, LoadError, NotEnoughMemoryError


def draft_spec(target: LoadSpec, its: ModelDescription, check: CancelCheck) -> LoadSpec:
    """It checks the draft model's configs against the model's, before any weight is downloaded."""
    name, options = str(target.options.draft_model), draft_options(target.options)
    try:
        if is_encoder(checkpoint := open_checkpoint(name, options, check)):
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
    return LoadSpec(absolute_name(name), options, arch, context)


def load_draft(target: LoadSpec, where: Placement, check: CancelCheck) -> tuple[Device, LoadSpec]:
    """Also returns the target's spec, with the profile of its draft model.

    It comes first, as the model's KV cache takes a share of what is left.
    """
    assert target.draft is not None
    spec = target.draft._replace(reserved=target.reserved)
    try:
        checkpoint = open_checkpoint(spec.model, spec.options, check)
        weights = load_with_cache(spec, Placement(gpu=where.gpu), checkpoint)
        device = weights.start(profile := weights.profile())
    except NotEnoughMemoryError as error:
        # Or other models might be unloaded for a draft whose target could then not fit.
        alone = target.options.model_copy(update={"draft_model": None})
        its = estimate(target.model, alone, check, read_description).least[error.device]
        problem = f"--draft-model {spec.model}: {error}; its target then needs {gib(its)}"
        raise NotEnoughMemoryError(problem, error.device, error.shortfall + its) from error
    except LoadError as error:
        raise LoadError(f"--draft-model {spec.model}: {error}") from error
    return device, target._replace(draft_profile=profile)
