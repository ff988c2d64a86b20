"""Whisper on a device, and the runner that gives it its steps."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from tercet_engine.audio.choosing import Logits, choose
from tercet_engine.checkpoints.whisper import WhisperConfig
from tercet_engine.models.whisper import FRAMES_PER_ROW, Whisper, cache_specs
from tercet_engine.runtime.device import translate_oom, wait_for_device
from tercet_engine.scheduler.window_scheduler import PlannedWindow
from tercet_engine.types.plan import Failure
from tercet_engine.types.speech import AUDIO_POSITIONS, Choice, SpeechTokens, WindowPass
from tercet_kernels.caches import BLOCK_SIZE
from tercet_kernels.interface import Backend, Batch, Capacity, Span

_AUDIO_BLOCKS = -(-AUDIO_POSITIONS // BLOCK_SIZE)
_NOT_FINITE = Failure("the model's output is not finite")


def slot_blocks(config: WhisperConfig) -> int:
    """Those of one window: its audio's, and then its text's."""
    return _AUDIO_BLOCKS + -(-config.max_target_positions // BLOCK_SIZE)


class SpeechDevice(Protocol):
    """It may be in this process, or in a worker."""

    def step(
        self, windows: Sequence[WindowPass], tokens: SpeechTokens
    ) -> list[Choice | Failure]: ...

    def synchronize(self) -> None:
        """As `Device.synchronize`."""


class LocalSpeechDevice(SpeechDevice):
    def __init__(self, model: Whisper, config: WhisperConfig, backend: Backend, slots: int) -> None:
        self._backend, size = backend, slot_blocks(config)
        caches = backend.caches(backend.cache_layout(cache_specs(config)), slots * size)
        self._tables = [_tables(range(slot * size, (slot + 1) * size)) for slot in range(slots)]
        audio = Capacity(AUDIO_POSITIONS, 1, AUDIO_POSITIONS)
        text = Capacity(slots + config.max_target_positions, slots, AUDIO_POSITIONS)
        self._encode = backend.record(partial(model.encode, caches=caches), audio)
        self._decode = backend.record(partial(model.decode, caches=caches), text)

    def step(self, windows: Sequence[WindowPass], tokens: SpeechTokens) -> list[Choice | Failure]:
        rows = zip(self.logits(windows), windows, strict=True)
        return [
            choose(row, w, tokens) if np.isfinite(row).all() else _NOT_FINITE for row, w in rows
        ]

    def logits(self, windows: Sequence[WindowPass]) -> Logits:
        """Those of each window's next token. They are valid until the next step."""
        spans = [Span(w.start, len(w.token_ids), self._tables[w.slot], 1) for w in windows]
        token_ids = [token for window in windows for token in window.token_ids]
        with translate_oom():
            for window in windows:
                if window.features is not None:
                    self._encode(self._audio_batch(window))
            logits = self._decode(
                Batch(token_ids, spans, visible_ends=[AUDIO_POSITIONS] * len(token_ids))
            )
            return logits[: len(windows)].float().cpu().numpy()

    def synchronize(self) -> None:
        wait_for_device(self._backend)

    def _audio_batch(self, window: WindowPass) -> Batch:
        padded = np.pad(window.features, [(FRAMES_PER_ROW // 2,) * 2, (0, 0)])
        frames = sliding_window_view(padded, FRAMES_PER_ROW, axis=0)[::2].swapaxes(1, 2)
        rows = torch.from_numpy(frames.copy()).flatten(1)  # [positions, frames * bins]
        span = Span(0, AUDIO_POSITIONS, self._tables[window.slot], 1)
        ends = [AUDIO_POSITIONS] * AUDIO_POSITIONS
        return Batch(range(-1, -1 - AUDIO_POSITIONS, -1), [span], rows, visible_ends=ends)


def _tables(blocks: range) -> tuple[tuple[int, ...], ...]:
    """Every table must reach the audio's end, so the text's repeats a block that is never read."""
    audio, text = tuple(blocks[:_AUDIO_BLOCKS]), tuple(blocks[_AUDIO_BLOCKS:])
    return audio, text + text[-1:] * (len(audio) - len(text))


class SpeechRunner:
    def __init__(self, device: SpeechDevice, tokens: SpeechTokens) -> None:
        self._device, self._tokens = device, tokens
        self._windows: Sequence[WindowPass] = []

    def launch(self, plan: Sequence[PlannedWindow]) -> None:
        self._windows = [each.work for each in plan]

    def collect(self) -> list[Choice | Failure]:
        return self._device.step(self._windows, self._tokens)

    def discard(self) -> None:
        self._device.synchronize()

    def forget(self, request_ids: Iterable[int]) -> None:
        """Nothing is kept between steps but the slots, which are the scheduler's."""
