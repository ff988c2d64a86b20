"""The part of an embedding model's load that runs in the server's process."""

import logging

from tercet_engine.embedding.encoder import EncoderRunner
from tercet_engine.embedding.inputs import EmbeddingInputs
from tercet_engine.embedding.modules import default_prompt, transformer_settings
from tercet_engine.embedding.scheduler import EmbeddingScheduler
from tercet_engine.inputs.renderer import PromptRenderer
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.loading.model_loader import (
    Assembled,
    ModelLoader,
    flags_for_our_decoder,
    unsupported_flag,
)
from tercet_engine.loading.spec import LoadSpec, MemoryProfile
from tercet_engine.models.checkpoint import Checkpoint
from tercet_engine.runtime.device import Device

logger = logging.getLogger(__name__)


def is_encoder(checkpoint: Checkpoint) -> bool:
    """Whether it computes each input in one pass, and generates nothing."""
    return checkpoint.embeds


class EncoderLoader(ModelLoader):
    _checkpoint: Checkpoint

    def __init__(self, checkpoint: Checkpoint, spec: LoadSpec) -> None:
        for flag in flags_for_our_decoder(spec.options):
            if flag in ("--lora", "--random-weights"):
                raise unsupported_flag(flag, "an embedding model")
            # The other flags only affect speed, and may be meant for another served model.
            logger.warning("%s does not apply to an embedding model", flag)
        self.spec = spec._replace(options=spec.options.model_copy(update={"tp": 1}))
        self._checkpoint = checkpoint
        self._tokenizer = Tokenizer(checkpoint.folder)
        self._renderer = PromptRenderer(self._tokenizer)

    def assemble(self, profile: MemoryProfile, device: Device) -> Assembled:
        shape, config = profile.embedding, transformer_settings(self._checkpoint)
        assert shape is not None
        stated = config.get("max_seq_length") or self._tokenizer.max_length
        inputs = EmbeddingInputs(
            tokenizer=self._tokenizer,
            renderer=self._renderer,
            vocabulary=shape.vocabulary,
            context=min(filter(None, [stated, shape.max_positions, self.spec.options.max_context])),
            dimensions=shape.dimensions,
            normalized=shape.normalized,
            prefix=default_prompt(self._checkpoint),
            lower_case=bool(config.get("do_lower_case")),
            batch_tokens=profile.capacity.rows,
            batch_inputs=profile.max_running,
        )
        scheduler = EmbeddingScheduler(profile.capacity.rows)
        return Assembled(
            self._bridge(scheduler, EncoderRunner(device), profile, overlap=False), inputs
        )
