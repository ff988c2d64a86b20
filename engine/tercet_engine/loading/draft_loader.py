"""Loads `--draft-model`, in this process and on the model's device."""

from tercet_engine.loading.description_cache import read_description
from tercet_engine.loading.encoder_loader import is_encoder
from tercet_engine.loading.spec import LoadSpec, ModelDescription, Placement
from tercet_engine.loading.weights import load_weights
from tercet_engine.models.architecture import Architecture
from tercet_engine.models.checkpoint import Checkpoint
from tercet_engine.models.sources import absolute_name, open_checkpoint
from tercet_engine.runtime.draft_model import MAX_LAG, DraftModel
from tercet_engine.types.errors import CancelCheck, LoadError

_MAX_CONTEXT = 32768  # and the tokens in its KV cache, for all replies together
_MAX_REPLIES = 32


class DraftLoader:
    """It checks the draft model's configs against the model's, before any weight is downloaded."""

    def __init__(self, target: LoadSpec, its: ModelDescription, check: CancelCheck) -> None:
        given, name = target.options, str(target.options.draft_model)
        if given.has_workers:
            raise LoadError("--draft-model is not supported with --tp, --isolate or --ray")
        if given.speculate != "off":
            raise LoadError("--draft-model and --speculate are alternatives: give only one")
        unset = dict.fromkeys(["draft_model", "revision", "lora"]) | {"kv_disk_bytes": 0}
        sizes = {"max_running": _MAX_REPLIES, "step_tokens": _MAX_REPLIES * MAX_LAG}
        options = given.model_copy(update=unset | sizes)
        try:
            self._checkpoint = checkpoint = open_checkpoint(name, options, check)
            if isinstance(checkpoint, Checkpoint) and is_encoder(checkpoint):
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
        context = min(target.context, arch.max_positions, _MAX_CONTEXT)
        options = options.model_copy(update={"kv_cache_tokens": context})
        self._spec = LoadSpec(absolute_name(name), options, arch, context)
        self._vocabulary = min(arch.vocabulary, its.architecture.vocabulary)

    def load(self) -> DraftModel:
        try:
            weights = load_weights(self._spec, Placement(), self._checkpoint)
            device = weights.start(profile := weights.profile())
        except LoadError as error:
            raise type(error)(f"--draft-model {self._spec.model}: {error}") from error
        rows, context = profile.capacity.rows, self._spec.context
        return DraftModel(device, profile.blocks, profile.groups, rows, context, self._vocabulary)
