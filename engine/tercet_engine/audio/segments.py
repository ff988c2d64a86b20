"""Turns a window's tokens into segments of text, and finds the audio that must be heard again."""

import re
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tercet_engine.audio.clips import Clip
from tercet_engine.types.speech import POSITIONS_PER_SECOND, Choice, Segment, SpeechTokens

# Whisper's own thresholds.
_MAX_COMPRESSION, _NO_SPEECH, _LOW_LOGPROB = 2.4, 0.6, -1.0
_MIN_HALVED_SECONDS = 4
_LOOP = re.compile(r"(.+?)\1{3,}", re.DOTALL)
_MIN_LOOP_CHARACTERS = 16
_TIMING_ERROR = 0.5  # seconds
# How much sound must follow the last segment, for the rest to be heard again. If the model has
# said that it is done, a little sound more likely means that its last timestamp was early.
_MISSED_SECONDS = {"unfinished": 0.2, "done": 3}
_PAUSE_SECONDS = 1  # sound after such a pause is not the last segment's


def read_window(
    clip: Clip,
    choices: Sequence[Choice],
    no_speech_prob: float,
    tokens: SpeechTokens,
    decode: Callable[[Sequence[int]], str],
) -> list[Segment | Clip]:
    """`choices` follow the forced ones. The result takes the clip's place, in order."""
    ids = [choice.token_id for choice in choices]
    logprob = sum(choice.logprob for choice in choices) / len(choices)
    if no_speech_prob > _NO_SPEECH and logprob < _LOW_LOGPROB:
        return []
    data = decode([token for token in ids if token < tokens.end]).encode()
    compression = len(data) / len(zlib.compress(data))
    # A loop seldom survives other audio. Nor does text that was too long for one window.
    loops = compression > _MAX_COMPRESSION or ids[-1] != tokens.end
    if loops and clip.seconds > _MIN_HALVED_SECONDS:
        cut = clip.pause(clip.seconds / 3, clip.seconds * 2 / 3)
        return [*clip.part(0, cut).trimmed(), *clip.part(cut).trimmed()]

    found: list[Segment | Clip] = []
    heard, last_text = 0.0, None
    for start, heard, own in _timed(ids, tokens, clip.seconds):
        text = _LOOP.sub(_once, decode(own)) if loops else decode(own)
        is_invented = not clip.part(start - _TIMING_ERROR, heard + _TIMING_ERROR).sound_seconds()
        if text.strip() and start < heard and not (is_invented or (loops and text == last_text)):
            times = round(clip.start + start, 2), round(clip.start + heard, 2)
            found.append(Segment(*times, text, own, logprob, no_speech_prob, compression))
        last_text = text
    has_pause = np.diff(clip.part(heard).sounds(), prepend=0).max(initial=0) > _PAUSE_SECONDS
    is_unfinished = has_pause or min(ids[-3:-1], default=0) >= tokens.first_timestamp
    ending = "unfinished" if is_unfinished else "done"
    if heard > _TIMING_ERROR and clip.part(heard).sound_seconds() > _MISSED_SECONDS[ending]:
        found += clip.part(clip.pause(heard - 0.2, heard + 0.2)).trimmed()
    return found


def _timed(
    ids: Sequence[int], tokens: SpeechTokens, seconds: float
) -> Iterator[tuple[float, float, list[int]]]:
    """Each segment's start, end and tokens. One that is left open lasts to the clip's end."""
    start, own = 0.0, list[int]()
    for token in ids:
        if token < tokens.end:
            own.append(token)
        elif token >= tokens.first_timestamp:
            time = min((token - tokens.first_timestamp) / POSITIONS_PER_SECOND, seconds)
            if own:
                yield start, time, own
            start, own = time, []
    if own:
        yield start, seconds, own


def _once(repeated: re.Match[str]) -> str:
    return repeated[1] if len(repeated[0]) >= _MIN_LOOP_CHARACTERS else repeated[0]
