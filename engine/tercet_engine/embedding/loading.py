"""Loads a sentence-transformers checkpoint. This blocks, so a worker runs it."""

from typing import Any

from tercet_engine.embedding.encoder import Encoder
from tercet_engine.embedding.inputs import EmbeddingText
from tercet_engine.embedding.modules import Modules
from tercet_engine.errors import LoadError, one_line
from tercet_engine.models.checkpoint import Checkpoint
from tercet_engine.models.pretrained import load_pretrained
from tercet_engine.tokenizer import Tokenizer
from tercet_kernels.interface import Backend


def load_encoder(
    checkpoint: Checkpoint,
    backend: Backend,
    *,
    max_context: int | None,
    step_tokens: int,
    max_running: int,
) -> tuple[Encoder, EmbeddingText]:
    try:
        modules = Modules(checkpoint, backend.device)
        settings = checkpoint.read("sentence_bert_config.json")
        prompts = checkpoint.read("config_sentence_transformers.json")
        prefix = (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")) or ""
        if prefix and not modules.includes_prompt:
            raise LoadError("a default prompt that is left out of the pooling is not supported")
        tokenizer = Tokenizer(checkpoint.folder)
        transformer = _transformer(checkpoint, backend)
        encoder = Encoder(transformer, modules, backend)
        dimensions = encoder.encode(tokenizer.encode_all(["a"])).shape[1]
    except LoadError:
        raise
    except Exception as error:  # the checkpoint's files can say anything
        raise LoadError(f"cannot set up the embedding model: {one_line(error)}") from error
    positions = getattr(transformer.config, "max_position_embeddings", None)
    limits = (settings.get("max_seq_length") or tokenizer.max_length, positions, max_context)
    return encoder, EmbeddingText(
        tokenizer=tokenizer,
        vocabulary=transformer.get_input_embeddings().num_embeddings,
        context=min(limit for limit in limits if limit),
        dimensions=dimensions,
        normalized=modules.normalized,
        prefix=prefix,
        lower_case=bool(settings.get("do_lower_case")),
        batch_tokens=step_tokens,
        batch_inputs=max_running,
    )


def _transformer(checkpoint: Checkpoint, backend: Backend) -> Any:
    if checkpoint.config.get("auto_map"):
        raise LoadError("this model needs code of its own, which is never run")
    if checkpoint.config.get("is_encoder_decoder"):
        raise LoadError("an embedding model with an encoder and a decoder is not supported")
    model = load_pretrained("AutoModel", checkpoint, backend, unused="pooler.")
    model.config.use_cache = False
    return model
