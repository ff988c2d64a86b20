"""Reads a Whisper checkpoint's settings. Each that changes a transcript is applied or refused."""

from typing import Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.types.errors import LoadError
from tercet_engine.types.options import first_problem


class WhisperConfig(BaseModel):
    """From `config.json`, `preprocessor_config.json` and `generation_config.json`."""

    vocab_size: PositiveInt
    num_mel_bins: PositiveInt = 80
    d_model: PositiveInt
    encoder_layers: PositiveInt
    decoder_layers: PositiveInt
    encoder_attention_heads: PositiveInt
    decoder_attention_heads: PositiveInt
    encoder_ffn_dim: PositiveInt
    decoder_ffn_dim: PositiveInt
    max_target_positions: PositiveInt = 448
    tie_word_embeddings: bool = True

    suppress_tokens: list[int] = []
    max_initial_timestamp_index: NonNegativeInt = 50
    is_multilingual: bool
    language: str | None = None
    """A fine-tune's default."""

    # No published checkpoint has other values.
    max_source_positions: Literal[1500] = 1500
    activation_function: Literal["gelu"] = "gelu"
    scale_embedding: Literal[False] = False
    quantization_config: None = None
    sampling_rate: Literal[16000] = 16000
    n_fft: Literal[400] = 400
    hop_length: Literal[160] = 160
    chunk_length: Literal[30] = 30
    do_normalize: Literal[False] = False
    repetition_penalty: Literal[1] = 1
    no_repeat_ngram_size: Literal[0] = 0
    num_beams: Literal[1] = 1


_ENGLISH_VOCABULARY = 51864


def is_whisper(checkpoint: AnyCheckpoint) -> bool:
    return bool(checkpoint.config.get("model_type") == "whisper")


def read_whisper_config(checkpoint: AnyCheckpoint) -> WhisperConfig:
    if checkpoint.config.get("architectures") not in (None, ["WhisperForConditionalGeneration"]):
        raise LoadError(f"{checkpoint.config['architectures']} does not transcribe")
    files = (
        checkpoint.config,
        checkpoint.read("preprocessor_config.json"),
        checkpoint.generation_config,
    )
    given = {name: value for file in files for name, value in file.items() if value is not None}
    given.setdefault("is_multilingual", given.get("vocab_size") != _ENGLISH_VOCABULARY)
    try:
        config = WhisperConfig.model_validate(given)
    except ValidationError as error:
        raise LoadError(f"this Whisper model's {' '.join(first_problem(error)):.200}") from None
    heads = config.encoder_attention_heads
    if heads != config.decoder_attention_heads or config.d_model % heads:
        raise LoadError(
            "Whisper's encoder and decoder must have the same heads, which divide d_model"
        )
    return config
