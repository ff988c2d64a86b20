"""Chooses a language model's drafters, and makes the runner that they work beside."""

import logging

from tercet_engine.grammar.matchers import GrammarMatchers
from tercet_engine.loading.spec import LoadSpec, MemoryProfile
from tercet_engine.runtime.device import Device
from tercet_engine.runtime.runner import ModelRunner
from tercet_engine.runtime.speculation import Drafter, Speculation
from tercet_engine.scheduler.cost_model import CostModel
from tercet_engine.scheduler.scheduler import Scheduler
from tercet_engine.speculation.draft_model import ModelDrafter
from tercet_engine.speculation.mtp import MtpDrafter
from tercet_engine.speculation.text import TextDrafter

logger = logging.getLogger(__name__)

# For a model on transformers' modules, whose shape is not known.
_USUAL_COST = CostModel(overhead=0, per_row=1, read_dense=8)


def runner_and_speculation(
    spec: LoadSpec,
    profile: MemoryProfile,
    scheduler: Scheduler,
    devices: tuple[Device, Device | None],
    matchers: GrammarMatchers | None,
) -> tuple[ModelRunner, Speculation | None]:
    """`devices` are the model's and its draft model's."""
    (device, draft_device), mode = devices, spec.options.speculate
    if not profile.draft_rows:
        return ModelRunner(device, matchers), None
    cost, drafters = profile.cost_model or _USUAL_COST, dict[str, Drafter]()
    if mode in ("auto", "ngram"):
        drafters["text and grammars"] = TextDrafter(matchers)
    if head := profile.mtp_cost and MtpDrafter(device, profile.mtp_cost):
        drafters["the multi-token head"] = head
    if draft_device and spec.draft and profile.draft:
        assert spec.architecture is not None
        assert spec.draft.architecture is not None
        vocabulary = min(spec.architecture.vocabulary, spec.draft.architecture.vocabulary)
        drafters["the draft model"] = ModelDrafter(draft_device, profile.draft, vocabulary, cost)
    logger.info("speculative decoding drafts from %s", ", ".join(drafters))
    runner = ModelRunner(device, matchers, head.fill_cache if head else None)
    return runner, Speculation(scheduler, [*drafters.values()], cost, always=mode == "mtp")
