"""Whisper's transcription: it hears a recording a few windows at a time."""

import math
import secrets
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import count, islice

from tercet_engine.audio.clips import Clip, clips_of
from tercet_engine.audio.features import log_mel
from tercet_engine.audio.files import measure, read_samples
from tercet_engine.audio.segments import read_window
from tercet_engine.fair_limiter import FairLimiter, on_behalf_of
from tercet_engine.runtime.lease import OpenLease
from tercet_engine.tasks.task import Job, run_batches
from tercet_engine.tasks.transcription import TranscribeCall, Transcription
from tercet_engine.types.client import Client
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.speech import (
    POSITIONS_PER_SECOND,
    Choice,
    Decoding,
    Segment,
    SpeechTokens,
    Transcript,
    WindowRequest,
)

_WINDOWS_AT_ONCE = 4  # of one recording. They share steps, and each holds its audio meanwhile.
_MAX_PROMPT_CHARACTERS = 4096  # far more than its tokens can spell


@dataclass(frozen=True, kw_only=True)
class WhisperTranscription(Transcription):
    tokens: SpeechTokens
    bins: int
    max_seconds: float
    languages: Mapping[str, str]
    """The names of those that it knows, by their codes."""
    default_language: str | None
    threads: FairLimiter = field(default_factory=lambda: FairLimiter(2))
    ids: Iterator[int] = field(default_factory=count)

    async def prepare(self, call: TranscribeCall, adapter: int, client: Client) -> Job[Transcript]:
        if not 0 <= call.temperature <= 1:
            raise InvalidRequestError("temperature must be from 0 to 1", "temperature")
        if call.translate and not self.tokens.languages:
            raise InvalidRequestError(
                "this model knows only English, so it cannot translate", "model"
            )
        language = self._language(call.language or self.default_language)
        seconds = await self.threads.run_sync(measure, call.audio, self.max_seconds)

        @asynccontextmanager
        async def run(open_lease: OpenLease) -> AsyncIterator[Transcript]:
            with on_behalf_of(client):
                transcript = await _Recording(self, call, language, client).transcribe(open_lease)
            yield transcript

        return Job(math.ceil(seconds * POSITIONS_PER_SECOND), run)

    def _language(self, given: str | None) -> str | None:
        """Its code, from a code, a locale such as `en-US`, or a name. None is to detect it."""
        name = (given or "").strip("<|> ").lower().replace("_", "-").partition("-")[0]
        if name in ("", "auto"):
            return None if self.tokens.languages else "en"
        if code := next(
            (code for code, its in self.languages.items() if name in (code, its)), None
        ):
            return code
        problem = f"language is {given!r:.40}, and this model knows {', '.join(self.languages)}"
        raise InvalidRequestError(problem, "language")


class _Recording:
    """One call's progress."""

    def __init__(
        self, task: WhisperTranscription, call: TranscribeCall, language: str | None, client: Client
    ) -> None:
        self._task, self._call, self._language, self._client = task, call, language, client
        self._tokenizer, self._group = task.inputs.tokenizer, next(task.ids)
        self._clips = clips_of(read_samples(call.audio, task.max_seconds))
        self._duration = 0.0
        self._queue: list[Segment | Clip] = []
        """In the recording's order, from its first clip that is still to be heard."""
        self._prompt: tuple[int, ...] = (self._token("startoftranscript"),)
        if text := call.prompt[-_MAX_PROMPT_CHARACTERS:].strip():
            ids = self._tokenizer.encode_escaped(task.inputs.renderer.escape(f" {text}"))
            ids = [token for token in ids if token < task.tokens.end][
                1 - task.inputs.context // 2 :
            ]
            self._prompt = (self._token("startofprev"), *ids, *self._prompt)

    async def transcribe(self, open_lease: OpenLease) -> Transcript:
        segments, in_thread = list[Segment](), self._task.threads.run_sync
        while windows := await in_thread(self._next_windows):
            results = await run_batches(open_lease, [[*windows.values()]])
            await in_thread(self._take, windows, results)
            while self._queue and isinstance(segment := self._queue[0], Segment):
                del self._queue[0]
                segments.append(segment)
                self._call.on_segment(segment)
        text, code = "".join(segment.text for segment in segments).strip(), self._language
        return Transcript(
            text, code, code and self._task.languages[code], round(self._duration, 3), segments
        )

    def _next_windows(self) -> dict[int, WindowRequest]:
        """By their places in the queue. The first goes alone if it must tell the language."""
        wanted = _WINDOWS_AT_ONCE if self._language else 1
        clips = {at: each for at, each in enumerate(self._queue) if isinstance(each, Clip)}
        while len(clips) < wanted and (clip := next(self._clips, None)):
            self._duration = clip.start + clip.seconds
            for trimmed in clip.trimmed():
                clips[len(self._queue)] = trimmed
                self._queue.append(trimmed)
        return {at: self._request(clip) for at, clip in islice(clips.items(), wanted)}

    def _request(self, clip: Clip) -> WindowRequest:
        task, call, forced = self._task, self._call, list[int | None]()
        if task.tokens.languages:
            kind = self._token("translate" if call.translate else "transcribe")
            forced = [self._token(self._language) if self._language else None, kind]
        decoding = Decoding(forced, call.temperature, secrets.randbits(63))
        room = min(task.inputs.context // 2 + len(forced), task.inputs.context - len(self._prompt))
        features = log_mel(clip.samples, task.bins)
        return WindowRequest(
            next(task.ids), features, self._prompt, decoding, room, self._group, self._client
        )

    def _take(
        self, windows: Mapping[int, WindowRequest], results: Mapping[int, Sequence[Choice]]
    ) -> None:
        for at, window in reversed([*windows.items()]):
            clip, choices = self._queue[at], results[window.id]
            assert isinstance(clip, Clip)
            own, no_speech = choices[len(window.decoding.forced) :], choices[0].no_speech_prob
            found = read_window(clip, own, no_speech, self._task.tokens, self._tokenizer.decode)
            self._queue[at : at + 1] = found
            if not self._language and any(isinstance(each, Segment) for each in found):
                self._language = self._tokenizer.decode([choices[0].token_id]).strip("<|>")

    def _token(self, name: str) -> int:
        return self._tokenizer.added_tokens[f"<|{name}|>"]
