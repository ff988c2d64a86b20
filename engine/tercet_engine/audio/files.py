"""Reads an audio file through PyAV, a little at a time. All of it blocks."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, groupby
from types import SimpleNamespace
from typing import Any, BinaryIO, NoReturn

import av
import numpy as np
from numpy.typing import NDArray

from tercet_engine.types.errors import InvalidRequestError

SAMPLE_RATE = 16000

Samples = NDArray[np.float32]

# FFmpeg has formats that name other files or URLs, such as playlists. None of these does.
_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,caf,mp3,aac,mov,flac,ogg,matroska,amr,mpeg",
    "protocol_whitelist": "none",
}
_STATES_ITS_LENGTH = {"flac", "mov"}  # the others are also written as streams, with a guess
_MAX_BAD_PACKETS = 8  # a tag or padding among an MP3's frames looks like a few


def measure(file: BinaryIO, limit: float) -> float:
    """Its seconds, found without decoding it. A header's are often missing, or a guess."""
    with _opened(file) as stream:
        stated = float((stream.duration or 0) * stream.time_base)
        is_exact = stream.container.format.name.partition(",")[0] in _STATES_ITS_LENGTH
        _check_length(stated if is_exact else 0, limit)
        ticks, most = 0, limit / stream.time_base
        for packet in stream.container.demux(stream):
            if (ticks := ticks + (packet.duration or 0)) > most:
                break
        _check_length(seconds := float(ticks * stream.time_base), limit)
        if is_exact and seconds < stated - 1:
            _refuse(f"is cut short: it has {seconds:.0f} of its {stated:.0f} seconds")
    return seconds


def read_samples(file: BinaryIO, limit: float) -> Iterator[Samples]:
    """In mono, at `SAMPLE_RATE`."""
    count = 0
    with _opened(file) as stream:
        for frame in _resampled(_frames(stream)):
            _check_length((count := count + frame.samples) / SAMPLE_RATE, limit + 1)
            yield _mixed(np.nan_to_num(frame.to_ndarray()).clip(-4, 4).reshape(frame.samples, -1))
    if not count:
        _refuse("holds no audio")


def _mixed(channels: Samples) -> Samples:
    """`[samples, channels]` as one. FFmpeg would drop some channels, and refuses some layouts."""
    powers = channels.var(0)
    mix: Samples = channels.sum(1) / max(np.count_nonzero(powers > powers.max() / 100), 1)
    have_cancelled = 2 * len(powers) ** 2 * mix.var() < powers.max()  # as when one is inverted
    return channels[:, powers.argmax()] if have_cancelled else mix


def _frames(stream: Any) -> Iterator[av.AudioFrame]:
    bad_packets = 0
    for packet in stream.container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if (bad_packets := bad_packets + 1) > _MAX_BAD_PACKETS:
                raise


def _resampled(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Files that were joined may change their rate or channels midway, and a resampler cannot."""
    for _, run in groupby(frames, lambda f: (f.sample_rate, f.layout.name, f.format.name)):
        resampler = av.AudioResampler("flt", None, SAMPLE_RATE, frame_size=SAMPLE_RATE)
        for frame in chain(run, [None]):
            if frame is not None:
                frame.pts = None  # gaps in a recording's timestamps would upset it
            yield from resampler.resample(frame)


@contextmanager
def _opened(file: BinaryIO) -> Iterator[Any]:
    """Gives its first audio stream."""
    if not file.seek(0, 2):
        _refuse("is empty")
    file.seek(0)
    try:
        # Without its name, as FFmpeg would trust the extension.
        reader = SimpleNamespace(read=file.read, seek=file.seek, tell=file.tell)
        with av.open(
            reader, "r", container_options=_OPTIONS, metadata_errors="ignore"
        ) as container:
            if not (container.streams.audio and container.streams.audio[0].codec_context):
                _refuse("has no audio track that can be decoded")
            yield container.streams.audio[0]
    except InvalidRequestError:
        raise
    except (av.FFmpegError, OSError, ValueError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or error
        _refuse(f"is damaged, or is not WAV, MP3, M4A, FLAC, Ogg or WebM ({cause})")


def _check_length(seconds: float, limit: float) -> None:
    if seconds > limit:
        _refuse(f"is longer than the limit of {limit:g} seconds (--max-audio-seconds)")


def _refuse(problem: str) -> NoReturn:
    raise InvalidRequestError(f"audio {problem}", "audio") from None
