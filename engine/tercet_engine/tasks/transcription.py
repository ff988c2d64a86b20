"""The task of a speech model. `whisper.py` does it, and is imported only for such a model."""

from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from tercet_engine.tasks.task import Task
from tercet_engine.types.speech import Segment, Transcript


class TranscribeCall(NamedTuple):
    """See `Engine.transcribe`."""

    audio: BinaryIO
    language: str | None
    prompt: str
    translate: bool
    temperature: float
    on_segment: Callable[[Segment], object]


class Transcription(Task[TranscribeCall, Transcript]):
    capability, does, do = "transcription", "transcribes speech", "transcribe speech"
