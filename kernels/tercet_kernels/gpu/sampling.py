"""Sends a batch's draws to the device, and brings the picks back, without waiting for either."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import triton
from torch import Tensor

from tercet_kernels.gpu import draws as kernels
from tercet_kernels.gpu.transfers import Transfers
from tercet_kernels.interface import Sample, SamplingRow

_TILE = 4096


@dataclass(frozen=True)
class DeviceSamples:
    token_ids: Tensor
    results: Callable[[], np.ndarray]
    counts: Sequence[int]

    def wait(self) -> list[Sample | None]:
        words = self.results().T  # [rows, columns]
        rows = zip(words.tolist(), words.view(np.float32).tolist(), self.counts, strict=True)
        return [_sample(*row) for row in rows]


def _sample(integers: list[int], floats: list[float], count: int) -> Sample | None:
    if not integers[kernels.FINITE.value]:
        return None
    likeliest = [
        (integers[column], floats[column + 1])
        for column in range(kernels.LIKELIEST.value, kernels.LIKELIEST.value + 2 * count, 2)
    ]
    logprob = floats[kernels.LOGPROB.value] if count >= 0 else None
    return Sample(integers[kernels.TOKEN.value], logprob, likeliest)


class Sampler:
    def __init__(self, device: torch.device) -> None:
        self._uploads, self._downloads = Transfers(device), Transfers(device)
        # A prompt comes again at every step, and is slow to convert. Its entry keeps its id taken.
        self._prompts: dict[int, tuple[Sequence[int], np.ndarray]] = {}

    def sample(self, logits: Tensor, draws: Sequence[SamplingRow]) -> DeviceSamples:
        rows, vocabulary = len(draws), logits.shape[1]
        counts = [-1 if d.logprobs is None else min(d.logprobs, vocabulary) for d in draws]
        columns = kernels.LIKELIEST.value + 2 * max([0, *counts])
        results = logits.new_empty(columns, rows, dtype=torch.int32)
        if draws:
            self._launch(logits, self._pack(draws, counts), results)
        # Even with no draws, waiting for these waits for the step. Otherwise the chunks of a long
        # prompt would all be queued at once, where no cancel could stop them.
        return DeviceSamples(
            results[kernels.TOKEN.value], self._downloads.download(results), counts
        )

    def _launch(self, logits: Tensor, packed: np.ndarray, results: Tensor) -> None:
        rows, vocabulary = results.shape[1], logits.shape[1]
        words = results.new_empty(len(packed))
        self._uploads.upload(packed, words)
        adjusted = logits.new_empty(rows, vocabulary, dtype=torch.float32)
        tile = min(triton.next_power_of_2(vocabulary), _TILE)
        warps = max(1, tile // 256)
        kernels.adjust[(rows,)](logits, adjusted, words, vocabulary, tile, num_warps=warps)
        kernels.pick[(rows,)](logits, adjusted, words, results, vocabulary, tile, num_warps=warps)

    def _pack(self, draws: Sequence[SamplingRow], counts: Sequence[int]) -> np.ndarray:
        """In the layout that `draws.py` describes."""
        self._prompts = {
            id(d.prompt): self._prompts.get(id(d.prompt))
            or (d.prompt, np.unique(np.array(d.prompt, np.int32)))
            for d in draws
        }
        floats, integers, lists = [], [], []
        at = len(draws) * kernels.DRAW_WORDS.value
        for d, count in zip(draws, counts, strict=True):
            penalties = d.repetition_penalty, d.presence_penalty, d.frequency_penalty
            floats.append((d.uniform, d.temperature, d.top_p, d.min_p, *penalties))
            starts = [at] * 5
            if d.prompt or d.output or d.bias or d.mask is not None:
                its_lists = [
                    self._prompts[id(d.prompt)][1],
                    np.array(d.output, np.int32),
                    np.fromiter(d.bias, np.int32),
                    np.fromiter(d.bias.values(), np.float32).view(np.int32),
                    np.empty(0, np.int32) if d.mask is None else d.mask,
                ]
                for index, values in enumerate(its_lists):
                    starts[index], at = at, at + len(values)
                lists += its_lists
            integers.append((d.top_k, count, *starts, at))
        table = [np.array(floats, np.float32).view(np.int32), np.array(integers, np.int32)]
        return np.concatenate([np.hstack(table).ravel(), *lists])
