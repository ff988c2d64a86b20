"""Uploads a batch's sampling rows and downloads the sampled tokens, both asynchronously."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat
from struct import Struct
from typing import TypeAlias

import numpy as np
import torch
import triton
from torch import Tensor

from tercet_kernels.gpu import sampling_kernels as kernels
from tercet_kernels.gpu.transfers import Transfers
from tercet_kernels.interface import Sample, SamplingRow, from_columns

_TILE_SEGMENTS = 32
_SCALARS, _OFFSETS = Struct("6fQ2i"), Struct("6i")
_NO_LISTS, _EMPTY = bytes(_OFFSETS.size), array("i")

_Prompts: TypeAlias = "dict[int, tuple[Sequence[int], array[int]]]"
"""By id(), each prompt and its distinct tokens. Holding a prompt keeps its id unique."""


@dataclass(frozen=True)
class DeviceSamples:
    token_ids: Tensor
    results: Callable[[], np.ndarray]
    counts: Sequence[int]

    def wait(self) -> list[Sample | None]:
        words = self.results().T  # [rows, columns]
        if max(self.counts, default=-1) < 0 and words[:, kernels.FINITE.value].all():
            token_ids = words[:, kernels.TOKEN.value].tolist()
            return [*from_columns(Sample, token_ids, repeat(None), repeat(()))]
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
        self._prompts: _Prompts = {}  # the last step's, as they are slow to convert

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
        known, self._prompts = self._prompts, {}
        params: list[bytes] = []
        lists, first = array("i"), len(sampling_rows) * kernels.PARAM_WORDS.value
        for row, count in zip(sampling_rows, counts, strict=True):
            offsets = _NO_LISTS
            if row.prompt or row.output or row.bias or row.mask is not None:
                ends = [first + len(lists)]
                for values in self._lists(row, known):
                    lists += values
                    ends.append(first + len(lists))
                offsets = _OFFSETS.pack(*ends)
            scalars = _SCALARS.pack(
                row.temperature, row.top_p, row.min_p,
                row.repetition_penalty, row.presence_penalty, row.frequency_penalty,
                row.seed, row.top_k, count,
            )  # fmt: skip
            params += scalars, offsets
        return np.frombuffer(b"".join([*params, lists]), np.int32)

    def _lists(self, row: SamplingRow, known: _Prompts) -> "list[array[int]]":
        prompt = known.get(id(row.prompt)) or (row.prompt, array("i", set(row.prompt)))
        self._prompts[id(row.prompt)] = prompt
        return [
            prompt[1],
            array("i", row.output),
            array("i", row.bias) if row.bias else _EMPTY,
            array("i", array("f", row.bias.values()).tobytes()) if row.bias else _EMPTY,
            _EMPTY if row.mask is None else array("i", row.mask.tobytes()),
        ]
