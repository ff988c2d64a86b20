"""Builds the sampler's input for each token, from the request and its output so far alone.

So there is no sampler state to undo after a failed step, or to restore after preemption.
"""

from tercet_engine.types.plan import Request, TokenView
from tercet_engine.types.sampling import keyed_bits
from tercet_kernels.interface import SamplingRow

_MAX_TEMPERATURE = 1e6  # past it, a float32 would overflow, and sampling is already uniform
_MAX_TOP_K = 2**31 - 1
_FORCING_BIAS = 1e30


def forced_row(token_id: int, logprobs: int | None) -> SamplingRow:
    """A row that is sure to pick this token, and still reports the model's logprob for it."""
    return SamplingRow(bias={token_id: _FORCING_BIAS}, logprobs=logprobs)


def sampling_row(request: Request, output: TokenView) -> SamplingRow:
    sampling, budget, position = request.sampling, request.thinking_budget, len(output)
    forced = (
        budget.forced_token(output.to_list()) if budget and budget.may_force(position) else None
    )
    if forced is not None:
        return forced_row(forced, sampling.logprobs)

    row = SamplingRow(logprobs=sampling.logprobs)
    if not sampling.is_greedy:
        row.uniform = keyed_bits(request.seed, position) / 2**52
        row.temperature = min(sampling.temperature or 1.0, _MAX_TEMPERATURE)
        row.top_k = max(0, min(sampling.top_k or 0, _MAX_TOP_K))
        row.top_p = sampling.top_p or 1.0
        row.min_p = sampling.min_p or 0.0

    if sampling.repetition_penalty not in (None, 1):
        row.repetition_penalty, row.prompt = sampling.repetition_penalty, request.prompt
    if row.prompt or sampling.presence_penalty or sampling.frequency_penalty:
        row.presence_penalty = sampling.presence_penalty or 0.0
        row.frequency_penalty = sampling.frequency_penalty or 0.0
        row.output = output.to_list()

    row.bias = sampling.logit_bias
    if sampling.min_tokens and position < sampling.min_tokens:
        # Finite, as a grammar may allow nothing but an end token.
        row.bias = {**row.bias, **dict.fromkeys(request.end_tokens, -_FORCING_BIAS)}
    if rules := request.token_rules:
        history = [*request.prompt, *output.to_list()] if rules.read_history else ()
        row.bias = rules.added_to(row.bias, history, is_first=not position)
    return row
