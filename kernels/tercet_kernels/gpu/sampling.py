"""Uploads a batch's sampling rows and downloads the sampled tokens, both asynchronously."""

import struct
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import triton
from torch import Tensor

from tercet_kernels.gpu import sampling_kernels as kernels
from tercet_kernels.gpu.transfers import Transfers
from tercet_kernels.interface import Sample, SamplingRow

_TILE_SEGMENTS = 32


@dataclass(frozen=True)
class DeviceSamples:
    token_ids: Tensor
    results: Callable[[], np.ndarray]
    counts: Sequence[int]

    def wait(self) -> list[Sample | None]:
        words = self.results().T  # [rows, columns]
        if max(self.counts, default=-1) < 0 and words[:, kernels.FINITE.value].all():
            return [Sample(token, None, ()) for token in words[:, kernels.TOKEN.value].tolist()]
        rows = zip(words.tolist(), words.view(np.float32).tolist(), self.counts, strict=True)
        return [_sample(*row) for row in rows]


def _sample(integers: list[int], floats: list[float], count: int) -> Sample | None:
    if not integers[kernels.FINITE.value]:
        return None
    top_logprobs = [
        (integers[column], floats[column + 1])
        for column in range(kernels.TOP_LOGPROBS.value, kernels.TOP_LOGPROBS.value + 2 * count, 2)
    ]
    logprob = floats[kernels.LOGPROB.value] if count >= 0 else None
    return Sample(integers[kernels.TOKEN.value], logprob, top_logprobs)


def _halves(seed: int) -> tuple[int, ...]:
    """Its low and high 32 bits, as signed words."""
    return struct.unpack("<ii", seed.to_bytes(8, "little"))


class Sampler:
    def __init__(self, device: torch.device) -> None:
        self._uploads, self._downloads = Transfers(device), Transfers(device)
        # Prompts are slow to convert, so cache them by id(). Holding each keeps its id unique.
        self._prompts: dict[int, tuple[Sequence[int], np.ndarray]] = {}

    def sample(self, logits: Tensor, sampling_rows: Sequence[SamplingRow]) -> DeviceSamples:
        rows, vocabulary = len(sampling_rows), logits.shape[1]
        counts = [-1 if r.logprobs is None else min(r.logprobs, vocabulary) for r in sampling_rows]
        columns = kernels.TOP_LOGPROBS.value + 2 * max([0, *counts])
        results = logits.new_empty(columns, rows, dtype=torch.int32)
        if sampling_rows:
            self._launch(logits, self._pack(sampling_rows, counts), results)
        # Download even with no rows, so that `wait` still waits for the step. Otherwise all the
        # chunks of a long prefill would be queued at once, and could no longer be cancelled.
        return DeviceSamples(
            results[kernels.TOKEN.value], self._downloads.download(results), counts
        )

    def _launch(self, logits: Tensor, packed: np.ndarray, results: Tensor) -> None:
        rows, vocabulary = results.shape[1], logits.shape[1]
        words = results.new_empty(len(packed))
        self._uploads.upload(packed, words)
        adjusted = logits.new_empty(rows, vocabulary, dtype=torch.float32)
        segments = triton.cdiv(vocabulary, kernels.SEGMENT.value)
        summaries = adjusted.new_empty(rows, kernels.SUMMARY_WORDS.value, segments)
        tile = min(all_segments := triton.next_power_of_2(segments), _TILE_SEGMENTS)
        logits, warps = logits.contiguous(), max(1, tile // 4)
        kernels.adjust[triton.cdiv(segments, tile), rows](
            logits, adjusted, summaries, words, vocabulary, segments, tile, num_warps=warps
        )
        kernels.pick[(rows,)](
            *(logits, adjusted, summaries, words.new_empty(rows, segments), words, results),
            *(vocabulary, segments, all_segments, tile),
            num_warps=warps,
        )

    def _pack(self, sampling_rows: Sequence[SamplingRow], counts: Sequence[int]) -> np.ndarray:
        """Pack the rows as int32 words, in the layout that the kernels' module describes."""
        self._prompts = {
            id(row.prompt): self._prompts.get(id(row.prompt))
            or (row.prompt, np.unique(np.array(row.prompt, np.int32)))
            for row in sampling_rows
            if row.prompt
        }
        floats: list[float] = []
        integers: list[int] = []
        lists = []
        at = len(sampling_rows) * kernels.PARAM_WORDS.value
        for row, count in zip(sampling_rows, counts, strict=True):
            penalties = row.repetition_penalty, row.presence_penalty, row.frequency_penalty
            floats += (row.temperature, row.top_p, row.min_p, *penalties)
            starts = [at] * 5
            if row.prompt or row.output or row.bias or row.mask is not None:
                row_lists = [
                    self._prompts[id(row.prompt)][1] if row.prompt else np.empty(0, np.int32),
                    np.array(row.output, np.int32),
                    np.fromiter(row.bias, np.int32),
                    np.fromiter(row.bias.values(), np.float32).view(np.int32),
                    np.empty(0, np.int32) if row.mask is None else row.mask,
                ]
                for index, values in enumerate(row_lists):
                    starts[index], at = at, at + len(values)
                lists += row_lists
            integers += (*_halves(row.seed), row.top_k, count, *starts, at)
        packed = array("f", floats), array("i", integers)
        table = [np.frombuffer(each, np.int32).reshape(len(counts), -1) for each in packed]
        return np.concatenate([np.hstack(table).ravel(), *lists])
