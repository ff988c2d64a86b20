"""Builds each token's draw from the request and its committed reply, and from nothing else.

So there is no sampler state to undo after a failed step, or to restore after preemption.
"""

from tercet_engine.types.plan import Request
from tercet_engine.types.sampling import keyed_bits
from tercet_kernels.interface import SamplingRow

# Past these, a float32 would overflow, and the effect is already complete.
_COLDEST, _HOTTEST = 1e-5, 1e6
_MAX_TOP_K = 2**31 - 1
_DECISIVE = 1e30


def forced_row(token_id: int, logprobs: int | None) -> SamplingRow:
    """One that is sure to pick this token, and still reports what the model made of it."""
    return SamplingRow(bias={token_id: _DECISIVE}, logprobs=logprobs)


def sampling_row(request: Request, output: tuple[int, ...]) -> SamplingRow:
    sampling = request.sampling
    if (
        request.thinking_budget
        and (forced := request.thinking_budget.forced_token(output)) is not None
    ):
        return forced_row(forced, sampling.logprobs)

    draw = SamplingRow(logprobs=sampling.logprobs)
    temperature = 1.0 if sampling.temperature is None else sampling.temperature
    if temperature >= _COLDEST and sampling.top_k != 1 and sampling.top_p != 0:
        draw.uniform = keyed_bits(request.seed, len(output)) / 2**52
        draw.temperature = min(temperature, _HOTTEST)
        draw.top_k = max(0, min(sampling.top_k or 0, _MAX_TOP_K))
        draw.top_p = sampling.top_p or 1.0
        draw.min_p = sampling.min_p or 0.0

    if sampling.repetition_penalty not in (None, 1):
        draw.repetition_penalty = sampling.repetition_penalty
        draw.prompt, draw.output = request.prompt, output
    if sampling.presence_penalty or sampling.frequency_penalty:
        draw.presence_penalty = sampling.presence_penalty
        draw.frequency_penalty = sampling.frequency_penalty
        draw.output = output

    draw.bias = sampling.logit_bias
    if len(output) < sampling.min_tokens:
        # Finite, as a grammar may leave nothing else.
        draw.bias = {**draw.bias, **dict.fromkeys(request.end_tokens, -_DECISIVE)}
    return draw
