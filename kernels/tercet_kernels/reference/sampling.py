"""A draw, step by step, in plain PyTorch."""

import math

import torch
from torch import Tensor

from tercet_kernels.interface import Sample, SamplingRow


def sample_row(logits: Tensor, draw: SamplingRow) -> Sample | None:
    logits = logits.float()  # [vocabulary]
    adjusted = _adjust(logits, draw)
    if not (logits.isfinite().all() and adjusted.max().isfinite()):
        return None
    token_id = int(adjusted.argmax()) if draw.temperature == 0 else _pick(adjusted, draw)
    if draw.logprobs is None:
        return Sample(token_id, None, [])
    logprobs = logits.log_softmax(0)
    top = logprobs.topk(min(draw.logprobs, len(logprobs)))
    likeliest = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    # Ties go to the lower id, as they do in a greedy pick.
    ranked = sorted(likeliest, key=lambda entry: (-entry[1], entry[0]))
    return Sample(token_id, float(logprobs[token_id]), ranked)


def _adjust(logits: Tensor, draw: SamplingRow) -> Tensor:
    logits = logits.clone()
    if (penalty := draw.repetition_penalty) != 1:
        seen = list({*draw.prompt, *draw.output})
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    if draw.output:
        counts = torch.tensor(draw.output, device=logits.device).bincount(minlength=len(logits))
        logits -= draw.frequency_penalty * counts + draw.presence_penalty * (counts > 0)
    if draw.bias:
        logits[list(draw.bias)] += logits.new_tensor(list(draw.bias.values()))
    if draw.mask is not None:
        bits = torch.tensor(draw.mask)[:, None] >> torch.arange(32) & 1
        logits[bits.flatten()[: len(logits)].to(logits.device) == 0] = -math.inf
    return logits


def _pick(logits: Tensor, draw: SamplingRow) -> int:
    weights = ((logits - logits.max()) / draw.temperature).exp().double()  # the largest is 1
    if 0 < draw.top_k < len(weights):
        weights[weights < weights.topk(draw.top_k).values[-1]] = 0
    if draw.top_p < 1:
        ranked = weights[weights > 0].sort(descending=True).values
        mass = ranked.cumsum(0)
        weights[weights < ranked[torch.searchsorted(mass, draw.top_p * mass[-1])]] = 0
    weights[weights < draw.min_p] = 0
    mass = weights.cumsum(0)
    return int(torch.searchsorted(mass, draw.uniform * mass[-1], right=True))
