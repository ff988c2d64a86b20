"""Samples from one row of logits, in plain PyTorch."""

import math

import numpy as np
import torch
from torch import Tensor

from tercet_kernels.interface import Sample, SamplingRow


def sample_row(logits: Tensor, params: SamplingRow) -> Sample | None:
    logits = logits.float()  # [vocabulary]
    adjusted = _adjust(logits, params)
    if not (logits.isfinite().all() and adjusted.max().isfinite()):
        return None
    token_id = int(adjusted.argmax()) if params.temperature == 0 else _sample(adjusted, params)
    if params.logprobs is None:
        return Sample(token_id, None, [])
    logprobs = logits.log_softmax(0)
    top = logprobs.topk(min(params.logprobs, len(logprobs)))
    pairs = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    # Ties go to the lower id, as in greedy sampling.
    ranked = sorted(pairs, key=lambda entry: (-entry[1], entry[0]))
    return Sample(token_id, float(logprobs[token_id]), ranked)


def _adjust(logits: Tensor, params: SamplingRow) -> Tensor:
    logits = logits.clone()
    if (penalty := params.repetition_penalty) != 1:
        seen = list({*params.prompt, *params.output})
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    if params.output:
        counts = torch.tensor(params.output, device=logits.device).bincount(minlength=len(logits))
        logits -= params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
    if params.bias:
        logits[list(params.bias)] += logits.new_tensor(list(params.bias.values()))
    if params.mask is not None:
        bits = torch.tensor(params.mask)[:, None] >> torch.arange(32) & 1
        logits[bits.flatten()[: len(logits)].to(logits.device) == 0] = -math.inf
    return logits


def _sample(logits: Tensor, params: SamplingRow) -> int:
    weights = ((logits - logits.max()) / params.temperature).exp().double()  # the largest is 1
    if 0 < params.top_k < len(weights):
        weights[weights < weights.topk(params.top_k).values[-1]] = 0
    if params.top_p < 1:
        ranked = weights[weights > 0].sort(descending=True).values
        mass = ranked.cumsum(0)
        weights[weights < ranked[torch.searchsorted(mass, params.top_p * mass[-1])]] = 0
    weights[weights < params.min_p] = 0
    return int((weights / _noise(params.seed, len(weights)).to(weights.device)).argmax())


def _noise(seed: int, count: int) -> Tensor:
    """It takes SplitMix64's top 31 bits, which its last step does not change."""
    bits = np.uint64(seed) + np.arange(1, count + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return torch.from_numpy(-np.log1p(((bits >> 33) + 0.5) / -(2**31)))
