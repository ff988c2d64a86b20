"""Loads a sentence-transformers checkpoint. This blocks, so a worker runs it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tercet_engine.embedding.encoder import Encoder
from tercet_engine.embedding.inputs import EmbeddingInputs
from tercet_engine.embedding.modules import Modules
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.loading.placement import Placement
from tercet_engine.models.checkpoint import Checkpoint
from tercet_engine.models.pretrained import load_pretrained
from tercet_engine.types.errors import LoadError, as_load_error
from tercet_engine.types.options import Options
from tercet_kernels.interface import Backend


class EncoderFacts(NamedTuple):
    backend: str
    vocabulary: int
    positions: int | None
    dimensions: int
    normalized: bool
    prefix: str
    step_tokens: int
    max_running: int


@dataclass(frozen=True)
class EncoderRecipe:
    model: str
    options: Options

    def load(self, placement: Placement) -> "ResidentEncoder":
        with as_load_error("cannot set up the embedding model"):
            return ResidentEncoder(Checkpoint(self.model), self.options, placement)


class ResidentEncoder:
    def __init__(self, checkpoint: Checkpoint, options: Options, placement: Placement) -> None:
        self.checkpoint = checkpoint
        self.backend = backend = placement.eager_backend(checkpoint, options, "float32")
        modules = Modules(checkpoint, backend.device)
        prompts = checkpoint.read("config_sentence_transformers.json")
        prefix = (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")) or ""
        if prefix and not modules.includes_prompt:
            raise LoadError("a default prompt that is left out of the pooling is not supported")
        transformer, on_cpu = _transformer(checkpoint, backend), backend.device.type == "cpu"
        self._encoder = Encoder(transformer, modules, backend)
        self._facts = EncoderFacts(
            backend=backend.name,
            vocabulary=transformer.get_input_embeddings().num_embeddings,
            positions=getattr(transformer.config, "max_position_embeddings", None),
            dimensions=self._encoder.encode([[0]]).shape[1],
            normalized=modules.normalized,
            prefix=prefix,
            step_tokens=options.step_tokens or (1024 if on_cpu else 16384),
            max_running=options.max_running or (64 if on_cpu else 256),
        )

    def measure(self) -> EncoderFacts:
        return self._facts

    def start(self, facts: EncoderFacts) -> Encoder:
        return self._encoder


def embedding_text(
    checkpoint: Checkpoint, tokenizer: Tokenizer, facts: EncoderFacts, max_context: int | None
) -> EmbeddingInputs:
    settings = checkpoint.read("sentence_bert_config.json")
    limits = (settings.get("max_seq_length") or tokenizer.max_length, facts.positions, max_context)
    return EmbeddingInputs(
        tokenizer=tokenizer,
        vocabulary=facts.vocabulary,
        context=min(limit for limit in limits if limit),
        dimensions=facts.dimensions,
        normalized=facts.normalized,
        prefix=facts.prefix,
        lower_case=bool(settings.get("do_lower_case")),
        batch_tokens=facts.step_tokens,
        batch_inputs=facts.max_running,
    )


def _transformer(checkpoint: Checkpoint, backend: Backend) -> Any:
    if checkpoint.config.get("auto_map"):
        raise LoadError("this model needs code of its own, which is never run")
    if checkpoint.config.get("is_encoder_decoder"):
        raise LoadError("an embedding model with an encoder and a decoder is not supported")
    model = load_pretrained("AutoModel", checkpoint, backend, unused="pooler.")
    model.config.use_cache = False
    return model
