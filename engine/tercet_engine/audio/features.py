"""Whisper's log-mel spectrogram."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tercet_engine.audio.files import SAMPLE_RATE, Samples
from tercet_engine.types.speech import AUDIO_POSITIONS

_FFT, _HOP, _FRAMES = 400, 160, 2 * AUDIO_POSITIONS
_HANN = np.hanning(_FFT + 1)[:-1].astype(np.float32)


def log_mel(samples: Samples, bins: int) -> NDArray[np.float32]:
    """`[frames, bins]`, of the samples and the silence that fills a window."""
    padded = np.pad(np.pad(samples, (0, _FRAMES * _HOP - len(samples))), _FFT // 2, "reflect")
    spectrum = np.fft.rfft(sliding_window_view(padded, _FFT)[::_HOP][:_FRAMES] * _HANN)
    power = (spectrum.real**2 + spectrum.imag**2).T
    # Not a matrix product, after which BLAS's threads would spin on the cores of our kernels.
    mel = np.stack([(power[band] * weights).sum(0) for band, weights in _filters(bins)], 1)
    logs = np.log10(np.maximum(mel, 1e-10))
    return np.asarray((np.maximum(logs, logs.max() - 8) + 4) / 4, np.float32)


@cache
def _filters(bins: int) -> list[tuple[NDArray[np.intp], NDArray[np.float32]]]:
    """Triangles of equal area, on Slaney's scale: linear to 1 kHz, and then logarithmic."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2000) / step, bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    hertz = np.fft.rfftfreq(_FFT, 1 / SAMPLE_RATE)
    triangles = [
        np.interp(hertz, e, [0, 2 / (e[2] - e[0]), 0]) for e in sliding_window_view(edges, 3)
    ]
    return [
        (band := np.flatnonzero(each), each[band, None].astype(np.float32)) for each in triangles
    ]
