"""Builds the sampler's input for each token, from the request and its output so far alone.

So there is no sampler state to undo after a failed step, or to restore after preemption.
What `DecodeRows` keeps is only a cache.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from tercet_engine.formats.chat_format import is_reasoning_after
from tercet_engine.types.plan import Chunk, DecodeBatch, Plan, Request, TokenView
from tercet_engine.types.reasoning import ThinkingBudget
from tercet_engine.types.sampling import BANNED, TokenRules
from tercet_kernels.interface import SamplingRow

_MAX_TEMPERATURE = 1e6  # past it, a float32 would overflow, and sampling is already uniform
_MAX_TOP_K = 2**31 - 1
_FORCING_BIAS = 1e30
# A reply's noise is one SplitMix64 stream. Each position skips this far, past any vocabulary.
_SEED_STRIDE = (2**24 + 1) * 0x9E3779B97F4A7C15 % 2**64
_SEED_MASK = 2**64 - 1
_WIDE_STEP = 16  # sequences; no backend screens its LM head for so many, so they need no look
_GRACE_TOKENS = 16  # past a thinking budget and the opening tag, to complete a character


def forced_row(token_id: int, logprobs: int | None) -> SamplingRow:
    """A row that is sure to pick this token, and still reports the model's logprob for it."""
    return SamplingRow(bias={token_id: _FORCING_BIAS}, logprobs=logprobs)


def sampling_row(request: Request, output: TokenView) -> SamplingRow:
    """A setting that makes it depend on the output must also be in `_is_steady`."""
    sampling, budget, position = request.sampling, request.thinking_budget, len(output)
    if budget and (forced := _closing_token(budget, output)) is not None:
        return forced_row(forced, sampling.logprobs)

    row = SamplingRow(logprobs=sampling.logprobs)
    if not sampling.is_greedy:
        row.seed = _seed_at(request, position)
        row.temperature = min(sampling.temperature or 1.0, _MAX_TEMPERATURE)
        row.top_k = max(0, min(sampling.top_k or 0, _MAX_TOP_K))
        row.top_p = sampling.top_p or 1.0
        row.min_p = sampling.min_p or 0.0

    if sampling.is_penalized:
        row.repetition_penalty = sampling.repetition_penalty or 1.0
        row.presence_penalty = sampling.presence_penalty or 0.0
        row.frequency_penalty = sampling.frequency_penalty or 0.0
        row.prompt = request.prompt if row.repetition_penalty != 1 else ()
        row.output = output.to_list()
        if (window := sampling.repeat_last_n or 0) > 0:
            row.prompt = row.prompt[position - window :] if position < window else ()
            row.output = row.output[-window:]

    row.bias = sampling.logit_bias
    if sampling.min_tokens and position < sampling.min_tokens:
        # Finite, as a grammar may allow nothing but an end token.
        row.bias = {**row.bias, **dict.fromkeys(request.end_tokens, -_FORCING_BIAS)}
    if rules := request.token_rules:
        history = [*request.prompt, *output.to_list()] if rules.needs_history else ()
        row.bias = biases_after(history, rules, row.bias, is_first=not position)
    return row


class DecodeRows:
    """The rows of a `DecodeBatch`. Most replies keep one, which each step brings up to date."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[SamplingRow, int, array[int]]] = {}
        """By request id: the row, its seed if `start` were 0, and its `output`."""

    def of(
        self, decodes: DecodeBatch, output_so_far: Callable[[Chunk], TokenView]
    ) -> list[SamplingRow]:
        """They are valid until the next call."""
        rows: list[SamplingRow] = []
        for request, start in zip(decodes.requests, decodes.starts, strict=True):
            if kept := self._kept.get(request.id):
                row, first_seed, output = kept
                row.seed = (first_seed + start * _SEED_STRIDE) & _SEED_MASK
                if output:  # only a row with penalties has any
                    # Its last token may be from a step that was then rolled back.
                    tokens = output_so_far(decodes.chunk(len(rows))).to_list(len(output) - 1)
                    output[-1:] = array("i", tokens)
            else:
                row = self._new_row(request, output_so_far(decodes.chunk(len(rows))))
            rows.append(row)
        return rows

    def forget(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            self._kept.pop(request_id, None)

    def _new_row(self, request: Request, output: TokenView) -> SamplingRow:
        row = sampling_row(request, output)
        if _is_steady(request, len(output)):
            row.output = tokens = array("i", row.output)
            first_seed = _seed_at(request, 1 - len(request.prompt))  # it saves a call at each step
            self._kept[request.id] = row, first_seed, tokens
        return row


def _is_steady(request: Request, position: int) -> bool:
    """Whether its later rows differ from this one only in their `seed`, and a longer `output`."""
    sampling = request.sampling
    return not (
        request.thinking_budget
        or position <= (sampling.min_tokens or 0)  # a rollback can go back one position
        or (sampling.is_penalized and (sampling.repeat_last_n or 0) > 0)
        or (request.token_rules and request.token_rules.needs_history)
    )


def top_logits(plan: Plan) -> int:
    """How many of a row's highest logits can decide a token of this step, or 0 if any can."""
    if len(plan) >= _WIDE_STEP:
        return 0
    most = 0
    for request in *plan.decodes.requests, *(c.request for c in plan.chunks if c.logit_rows):
        sampling = request.sampling
        top = 1 if sampling.is_greedy else min(sampling.top_k or 0, _MAX_TOP_K)
        biased = sampling.logit_bias or sampling.min_tokens or request.token_rules
        biased = biased or sampling.is_penalized
        if top <= 0 or biased or request.grammar or sampling.logprobs is not None:
            return 0
        most = max(most, top)
    return most


def biases_after(
    history: Sequence[int], rules: TokenRules, logit_bias: Mapping[int, float], *, is_first: bool
) -> dict[int, float]:
    """The biases for the token after `history`, which is the prompt and the reply so far."""
    biases, added = dict(rules.biases), [*logit_bias.items()]
    for sequence, bias in rules.sequence_biases.items():
        if tuple(history[1 - len(sequence) :]) == sequence[:-1]:
            added.append((sequence[-1], bias))
    for token, bias in added:
        biases[token] = max(biases.get(token, 0.0) + bias, BANNED)
    if is_first:
        biases |= dict.fromkeys(rules.begin_suppress_tokens, BANNED)
    if rules.no_repeat_ngram_size:
        biases |= dict.fromkeys(_repeating(history, rules.no_repeat_ngram_size - 1), BANNED)
    return biases


def _seed_at(request: Request, position: int) -> int:
    return (request.seed + position * _SEED_STRIDE) & _SEED_MASK


def _repeating(history: Sequence[int], length: int) -> Iterator[int]:
    """The tokens that followed the last `length` tokens, wherever those came before."""
    if not length:
        yield from history
        return
    last, end = history[-length:], length - 1
    with suppress(ValueError):  # `index` is much quicker than a loop, and raises at the end
        while True:
            end = history.index(last[-1], end, len(history) - 1) + 1
            if history[end - length : end] == last:
                yield history[end]


def _closing_token(thinking: ThinkingBudget, output: TokenView) -> int | None:
    """The next token of the closing tag, if the budget has ended the reasoning."""
    last_start = thinking.budget + len(thinking.tags.opening) + _GRACE_TOKENS
    if not thinking.budget <= len(output) < last_start + len(thinking.closing_ids):
        return None
    tokens = output.to_list()
    reply = b"".join(map(thinking.token_bytes, tokens[: thinking.budget]))
    for start in range(thinking.budget, min(len(tokens), last_start) + 1):
        text = reply.decode(errors="replace")
        whole = start == last_start or not text.endswith("\ufffd")
        if whole and is_reasoning_after(text, thinking.tags):
            return next(iter(thinking.closing_ids[len(tokens) - start :]), None)
        reply += b"".join(map(thinking.token_bytes, tokens[start : start + 1]))
    return None
