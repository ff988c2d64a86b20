"""Uploads a batch's sampling rows and downloads the sampled tokens, both asynchronously."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from struct import Struct

import numpy as np
import torch
import triton
from torch import Tensor

from tercet_kernels.gpu import sampling_kernels as kernels
from tercet_kernels.gpu.transfers import Transfers
from tercet_kernels.interface import Sample, SamplingRow

_TILE_SEGMENTS = 32
_FIELDS = attrgetter(
    *("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty"),
    *("frequency_penalty", "seed", "top_k"),
)
_SCALARS, _OFFSETS = Struct("6fQ2i"), Struct("6i")
_NO_LISTS, _EMPTY = bytes(_OFFSETS.size), array("i")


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


class Sampler:
    def __init__(self, device: torch.device) -> None:
        self._uploads, self._downloads = Transfers(device), Transfers(device)
        # Prompts are slow to convert, so cache them by id(). Holding each keeps its id unique.
        self._prompts: dict[int, tuple[Sequence[int], array[int]]] = {}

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
            or (row.prompt, array("i", set(row.prompt)))
            for row in sampling_rows
            if row.prompt
        }
        params: list[bytes] = []
        lists, first = array("i"), len(sampling_rows) * kernels.PARAM_WORDS.value
        for row, count in zip(sampling_rows, counts, strict=True):
            offsets = _NO_LISTS
            if row.prompt or row.output or row.bias or row.mask is not None:
                ends = [first + len(lists)]
                for values in self._lists(row):
                    lists += values
                    ends.append(first + len(lists))
                offsets = _OFFSETS.pack(*ends)
            params += _SCALARS.pack(*_FIELDS(row), count), offsets
        return np.frombuffer(b"".join([*params, lists]), np.int32)

    def _lists(self, row: SamplingRow) -> "list[array[int]]":
        return [
            self._prompts[id(row.prompt)][1] if row.prompt else _EMPTY,
            array("i", row.output),
            array("i", row.bias) if row.bias else _EMPTY,
            array("i", array("f", row.bias.values()).tobytes()) if row.bias else _EMPTY,
            _EMPTY if row.mask is None else array("i", row.mask.tobytes()),
        ]
