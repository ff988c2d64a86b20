"""Reading the files that people record, and cutting them into windows."""

import io
import tracemalloc
import wave

import numpy as np
import pytest

from tercet_engine import InvalidRequestError
from tercet_engine.audio.clips import clips_of
from tercet_engine.audio.files import measure, read_samples
from tests.support.speech import RATE, recorded

TONE = 0.3 * np.sin(2 * np.pi * 440 * np.arange(6 * RATE) / RATE)
FORMATS = [
    ("wav", "pcm_s24le", 96000, "5.1"),
    ("wav", "pcm_mulaw", 8000, "mono"),
    ("mp3", "mp3", 44100, "stereo"),
    ("ipod", "aac", 48000, "stereo"),
    ("flac", "flac", 22050, "mono"),
    ("ogg", "libopus", 48000, "stereo"),
    ("webm", "libopus", 48000, "mono"),
]


def read(data, limit=60):
    return measure(file := io.BytesIO(data), limit), np.concatenate([*read_samples(file, limit)])


@pytest.mark.parametrize("kind", FORMATS, ids=str)
def test_each_format_gives_the_same_sound(kind):
    seconds, samples = read(recorded(TONE, *kind))
    assert (seconds, len(samples) / RATE) == pytest.approx((6, 6), abs=0.1)
    assert np.abs(np.fft.rfft(samples[RATE : 2 * RATE])).argmax() == 440
    assert 0.1 < samples.std() < 0.4
    with pytest.raises(InvalidRequestError, match="longer than the limit of 5 seconds"):
        measure(io.BytesIO(recorded(TONE, *kind)), 5)


@pytest.mark.parametrize("gains", [[0, 0, 0, 1, 0, 0], [1, -1], [1] * 9, [1] * 32], ids=str)
def test_no_channel_is_dropped_or_cancelled(gains):
    with wave.open(file := io.BytesIO(), "wb") as output:
        output.setparams((len(gains), 2, 2 * RATE, 0, "NONE", ""))
        output.writeframes((np.outer(TONE, gains) * 2**15).astype("<i2").tobytes())
    samples = read(file.getvalue())[1]
    assert (np.abs(np.fft.rfft(samples[:RATE])).argmax(), samples.std() > 0.03) == (880, True)


def test_joined_files_may_change_their_rate():
    joined = recorded(TONE, "mp3", "mp3", 44100) + recorded(TONE, "mp3", "mp3", 22050, "stereo")
    assert len(read(joined)[1]) / RATE == pytest.approx(12, abs=0.3)


def test_a_bad_file_says_why(tmp_path):
    (other := tmp_path / "other.wav").write_bytes(recorded(TONE))
    flac, m4a = recorded(TONE, "flac", "flac"), recorded(TONE, "ipod", "aac")
    for data, why in [
        (b"", "is empty"),
        (b"plain text" * 99, "is not WAV"),
        (recorded(TONE)[:44], "no audio|damaged"),
        (flac[: len(flac) // 2], "cut short"),
        (m4a[: len(m4a) // 2], "damaged"),
        (f"ffconcat version 1.0\nfile '{other}'\n".encode(), "is not WAV"),
        (f"#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\n{other}\n".encode(), "is not WAV"),
    ]:
        with pytest.raises(InvalidRequestError, match=why):
            read(data)


def test_clips_leave_no_gap_and_memory_does_not_grow_with_the_recording():
    def peak(minutes):
        file, end = io.BytesIO(recorded(np.tile(TONE, 10 * minutes))), 0
        tracemalloc.start()
        for clip in clips_of(read_samples(file, 3600)):
            assert (clip.start, clip.seconds <= 30) == (pytest.approx(end), True)
            end += clip.seconds
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert end == pytest.approx(60 * minutes)
        return most

    # Twice, as Python may grow a table of its own during one.
    assert min(peak(12), peak(12)) < 1.2 * peak(2)
