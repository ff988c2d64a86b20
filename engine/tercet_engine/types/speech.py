"""The plain data of speech to text. A window is up to 30 seconds of audio, decoded by itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tercet_engine.types.client import Client

AUDIO_POSITIONS = 1500
"""The encoder's rows for a window, however short its audio."""
POSITIONS_PER_SECOND = 50


@dataclass(frozen=True, slots=True)
class Segment:
    start: float
    end: float
    """In seconds, from the start of the recording."""
    text: str
    token_ids: Sequence[int]
    avg_logprob: float
    no_speech_prob: float
    compression_ratio: float
    """These three are of its whole window."""


@dataclass(frozen=True, slots=True)
class Transcript:
    text: str
    language: str | None
    """Its code, such as `en`. None if it was not given, and there was no speech."""
    language_name: str | None
    duration: float
    segments: Sequence[Segment]


class SpeechTokens(NamedTuple):
    """Whisper's special tokens. The timestamps are the last of the vocabulary, 20 ms apart."""

    end: int
    no_speech: int
    first_timestamp: int
    latest_start: int
    """The last timestamp that a window's text may begin with."""
    languages: Sequence[int]
    suppressed: Sequence[int]


class Decoding(NamedTuple):
    """How to choose a window's tokens."""

    forced: Sequence[int | None]
    """Its first tokens: the language, or None to detect it, and the task."""
    temperature: float
    seed: int


class WindowRequest(NamedTuple):
    id: int
    features: Any
    """A log-mel spectrogram in NumPy, `[2 * AUDIO_POSITIONS, bins]`."""
    prompt: tuple[int, ...]
    """It ends with the token that starts a transcript."""
    decoding: Decoding
    max_tokens: int
    group: int
    client: Client

    @property
    def input_tokens(self) -> int:
        return AUDIO_POSITIONS + len(self.prompt)


class WindowPass(NamedTuple):
    """What the device needs of one window, in one step."""

    slot: int
    """Which part of the KV cache is its own."""
    features: Any
    """None once they have been encoded."""
    start: int
    token_ids: Sequence[int]
    output: tuple[int, ...]
    decoding: Decoding


class Choice(NamedTuple):
    token_id: int
    logprob: float
    no_speech_prob: float
    """It has a meaning only for a window's first token."""
