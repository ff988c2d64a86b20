"""Wires a speech model."""

import logging
from typing import Any

from tercet_engine.assembly.assembler import Assembled, Assembler, on_one_device
from tercet_engine.audio.device import SpeechDevice, SpeechRunner, slot_blocks
from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.checkpoints.transformers_internals import whisper_languages
from tercet_engine.checkpoints.whisper import read_whisper_config
from tercet_engine.distributed.group import RemoteSpeech
from tercet_engine.inputs.renderer import PromptRenderer
from tercet_engine.inputs.text import TextInputs
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.loading.spec import LoadSpec, MemoryProfile
from tercet_engine.runtime.bridge import Bridge
from tercet_engine.runtime.core import Core
from tercet_engine.scheduler.window_scheduler import WindowScheduler
from tercet_engine.tasks.task import Task
from tercet_engine.tasks.whisper import WhisperTranscription
from tercet_engine.types.errors import LoadError
from tercet_engine.types.info import ModelInfo
from tercet_engine.types.speech import AUDIO_POSITIONS, SpeechTokens

logger = logging.getLogger(__name__)

_NEEDED = "endoftext", "startoftranscript", "startofprev", "notimestamps", "transcribe", "translate"


class SpeechAssembler(Assembler):
    remote_device = RemoteSpeech

    def __init__(self, checkpoint: AnyCheckpoint, spec: LoadSpec) -> None:
        options, config = spec.options, read_whisper_config(checkpoint)
        if options.lora or options.random_weights:
            flag = "--lora" if options.lora else "--random-weights"
            raise LoadError(f"{flag} is not supported for a speech model")
        if options.tp > 1:  # it may be meant for another served model, as may --kv-cache-tokens
            logger.warning("--tp does not apply to a speech model")
        own = on_one_device(options).model_copy(update={"kv_cache_tokens": None})
        self.spec = spec._replace(options=own, context=AUDIO_POSITIONS)
        self._checkpoint, self._config = checkpoint, config
        self._tokenizer = Tokenizer(*checkpoint.tokenizer())
        ids = {name.strip("<|>"): token for name, token in self._tokenizer.added_tokens.items()}
        if missing := [name for name in _NEEDED if name not in ids]:
            raise LoadError(f"the tokenizer lacks Whisper's token <|{missing[0]}|>")
        known = ids if config.is_multilingual else ["en"]
        self._languages = {
            code: name for code, name in whisper_languages().items() if code in known
        }
        self._tokens = SpeechTokens(
            end=ids["endoftext"],
            no_speech=ids["notimestamps"] - 1,  # its name differs between releases
            first_timestamp=(first := ids["notimestamps"] + 1),
            latest_start=first + config.max_initial_timestamp_index,
            languages=[ids[code] for code in self._languages if config.is_multilingual],
            suppressed=[token for token in config.suppress_tokens if 0 <= token < ids["endoftext"]],
        )

    def info(self) -> ModelInfo:
        return self._info(
            task=WhisperTranscription.capability, context=self._config.max_target_positions
        )

    def assemble(self, profile: MemoryProfile, device: SpeechDevice) -> Assembled:
        config, options = self._config, self.spec.options
        scheduler = WindowScheduler(profile.max_running, slot_blocks(config), self._tokens.end)
        runner = SpeechRunner(device, self._tokens)
        return Assembled(Bridge(scheduler, runner, step_timeout=options.step_timeout))

    def tasks(self, profile: MemoryProfile, core: Core) -> list[Task[Any, Any]]:
        config, options = self._config, self.spec.options
        inputs = TextInputs(
            tokenizer=self._tokenizer,
            renderer=PromptRenderer(self._tokenizer),
            vocabulary=config.vocab_size,
            context=config.max_target_positions,
        )
        task = WhisperTranscription(
            inputs=inputs,
            open_lease=core.open_lease,
            tokens=self._tokens,
            bins=config.num_mel_bins,
            max_seconds=options.max_audio_seconds,
            languages=self._languages,
            default_language=config.language,
        )
        return [task]
