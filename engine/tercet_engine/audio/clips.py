"""Cuts a recording at its pauses, so that each window can be transcribed without the others."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tercet_engine.audio.files import SAMPLE_RATE, Samples

_WINDOW_SECONDS, _EARLIEST_CUT = 30, 22
_FRAME_SECONDS = 0.02
_FRAME = int(_FRAME_SECONDS * SAMPLE_RATE)
_SILENCE = 1e-8  # a power of -80 dB
_ABOVE_NOISE = 2  # times its power. A hum or a hiss never rises so far above itself.
_LEAD_SECONDS, _TAIL_SECONDS = 0.3, 1
_LONG_SILENCE, _CLICK_SECONDS = 5, 0.15


class Clip(NamedTuple):
    start: float
    """In the recording. Every other time here is in the clip."""
    samples: Samples
    noise: float
    """The power of the quiet parts around it."""

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE

    def part(self, start: float, end: float = _WINDOW_SECONDS) -> "Clip":
        first, last = (round(max(time, 0) * SAMPLE_RATE) for time in (start, end))
        return Clip(self.start + first / SAMPLE_RATE, self.samples[first:last], self.noise)

    def sounds(self) -> NDArray[np.floating]:
        """The times of its frames that stand out from the noise."""
        is_loud = _power(self.samples, 5) > max(_SILENCE, _ABOVE_NOISE * self.noise)
        return np.flatnonzero(is_loud) * _FRAME_SECONDS

    def sound_seconds(self) -> float:
        return len(self.sounds()) * _FRAME_SECONDS

    def trimmed(self) -> list["Clip"]:
        """Its parts that have sound. Whisper loses its place in a long silence."""
        sounds = self.sounds()
        runs = np.split(sounds, np.flatnonzero(np.diff(sounds) > _LONG_SILENCE) + 1)
        return [
            # Its text must begin within the first second.
            self.part(run[0] - _LEAD_SECONDS if run[0] > 1 else 0, run[-1] + _TAIL_SECONDS)
            for run in runs
            if len(run) * _FRAME_SECONDS > _CLICK_SECONDS
        ]

    def pause(self, earliest: float, latest: float) -> float:
        """The quietest moment between these. A long pause beats the short one inside a word."""
        part = self.part(earliest, latest)
        power = _power(part.samples, 15) + _power(part.samples, 3)
        return part.start - self.start + (power.argmin() + 0.5) * _FRAME_SECONDS


def clips_of(pieces: Iterable[Samples]) -> Iterator[Clip]:
    """They follow each other with no gap, and each fits in a window."""
    start, held, count = 0.0, list[Samples](), 0
    for piece in pieces:
        held.append(piece)
        if (count := count + len(piece)) > _WINDOW_SECONDS * SAMPLE_RATE:
            whole = _clip(start, np.concatenate(held))
            cut = whole.pause(_EARLIEST_CUT, _WINDOW_SECONDS)
            yield whole.part(0, cut)
            start, rest, _ = whole.part(cut, whole.seconds)
            held, count = [rest], len(rest)
    if count:
        yield _clip(start, np.concatenate(held))


def _clip(start: float, samples: Samples) -> Clip:
    return Clip(start, samples, float(np.quantile(_power(samples, 5), 0.05)))


def _power(samples: Samples, frames: int) -> NDArray[np.float64]:
    """For each frame, the mean over so many frames around it."""
    if len(samples) < _FRAME:
        return np.zeros(1)
    each = samples[: len(samples) // _FRAME * _FRAME].reshape(-1, _FRAME).var(1)
    return np.convolve(np.pad(each, frames // 2, "edge"), np.full(frames, 1 / frames), "valid")
