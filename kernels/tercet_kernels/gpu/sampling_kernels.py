"""The sampling kernels. Each Triton program takes one row of logits, and loops over it in tiles.

There is no sort: top-k and top-p are thresholds, found by bisection.
"""

import triton
import triton.language as tl

# Each SamplingRow is packed as PARAM_WORDS int32 words. These hold float32 bits:
UNIFORM, TEMPERATURE, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY = map(tl.constexpr, range(7))
# These are integers; LOGPROBS is -1 for none:
TOP_K, LOGPROBS = map(tl.constexpr, range(7, 9))
# These are the offsets in `words` of its lists, each of which ends where the next begins:
PROMPT, OUTPUT, BIAS_IDS, BIAS_VALUES, MASK, END = map(tl.constexpr, range(9, 15))
PARAM_WORDS = tl.constexpr(15)

# Results are `[columns, rows]` of int32 words. From TOP_LOGPROBS on, ids alternate with logprobs.
TOKEN, FINITE, LOGPROB, TOP_LOGPROBS = map(tl.constexpr, range(4))

_LIST_TILE = tl.constexpr(512)
_INFINITY = tl.constexpr(float("inf"))
_MIN_SCORE = tl.constexpr(-87.0)  # just above where exp() becomes subnormal in float32


@triton.jit
def _float(words):
    return tl.load(words).to(tl.float32, bitcast=True)


@triton.jit
def adjust(logits, adjusted, words, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    """Copy a row of logits to float32, and apply its penalties, bias and mask."""
    params = words + tl.program_id(0) * PARAM_WORDS
    logits += tl.program_id(0).to(tl.int64) * VOCABULARY
    adjusted += tl.program_id(0).to(tl.int64) * VOCABULARY
    lanes = tl.arange(0, TILE)
    for first in range(0, VOCABULARY, TILE):
        inside = first + lanes < VOCABULARY
        tl.store(adjusted + first + lanes, tl.load(logits + first + lanes, inside), inside)

    prompt, output = tl.load(params + PROMPT), tl.load(params + OUTPUT)
    bias_ids, bias_values = tl.load(params + BIAS_IDS), tl.load(params + BIAS_VALUES)
    penalty = _float(params + REPETITION)
    _penalize(logits, adjusted, words, prompt, output, penalty, 0.0)
    _penalize(logits, adjusted, words, output, bias_ids, penalty, _float(params + PRESENCE))
    tl.debug_barrier()
    # Every addend for one token is the same, so the order of the atomics does not matter.
    entries = tl.arange(0, _LIST_TILE)
    change = tl.zeros((_LIST_TILE,), tl.float32) - _float(params + FREQUENCY)
    for first in range(output, bias_ids, _LIST_TILE):
        listed = first + entries < bias_ids
        tl.atomic_add(adjusted + tl.load(words + first + entries, listed, 0), change, listed)
    tl.debug_barrier()
    for first in range(bias_ids, bias_values, _LIST_TILE):
        listed = first + entries < bias_values
        bias = tl.load(words + first + entries + bias_values - bias_ids, listed, 0)
        ids = tl.load(words + first + entries, listed, 0)
        tl.atomic_add(adjusted + ids, bias.to(tl.float32, bitcast=True), listed)
    tl.debug_barrier()
    mask = tl.load(params + MASK)
    if mask < tl.load(params + END):
        for first in range(0, VOCABULARY, TILE):
            tokens = first + lanes
            word = tl.load(words + mask + tokens // 32, tokens < VOCABULARY, -1)
            tl.store(adjusted + tokens, -_INFINITY, (word >> (tokens % 32)) & 1 == 0)


@triton.jit
def _penalize(logits, adjusted, words, begin, end, penalty, presence):
    """This reads the raw logit, so a token that is listed twice is penalized once."""
    tl.debug_barrier()
    for first in range(begin, end, _LIST_TILE):
        at = first + tl.arange(0, _LIST_TILE)
        ids = tl.load(words + at, at < end, 0)
        logit = tl.load(logits + ids).to(tl.float32)
        logit = tl.where(logit > 0, logit / penalty, logit * penalty)
        tl.store(adjusted + ids, logit - presence, at < end)


@triton.jit
def pick(logits, adjusted, words, results, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    params, rows = words + tl.program_id(0) * PARAM_WORDS, tl.num_programs(0)
    logits += tl.program_id(0).to(tl.int64) * VOCABULARY
    adjusted += tl.program_id(0).to(tl.int64) * VOCABULARY
    results += tl.program_id(0)

    peak, token = _next_largest(adjusted, _INFINITY, -1, VOCABULARY, TILE)
    finite = _all_finite(logits, VOCABULARY, TILE) & (tl.abs(peak) < _INFINITY)
    temperature = _float(params + TEMPERATURE)
    if finite & (temperature > 0):
        token = _sample_token(adjusted, peak, temperature, params, VOCABULARY, TILE)
    # The next step reads this id before the host knows whether the row failed.
    token = tl.where(finite, token, 0)
    tl.store(results + TOKEN * rows, token)
    tl.store(results + FINITE * rows, finite.to(tl.int32))

    count = tl.load(params + LOGPROBS)
    if finite & (count >= 0):
        largest, top_id = _next_largest(logits, _INFINITY, -1, VOCABULARY, TILE)
        _, total, _, _ = _tally(logits, largest, 1.0, _MIN_SCORE, VOCABULARY, TILE)
        logsumexp = largest + tl.log(total)
        logprob = tl.load(logits + token).to(tl.float32) - logsumexp
        tl.store(results + LOGPROB * rows, logprob.to(tl.int32, bitcast=True))
        for rank in range(count):
            entry = results + (TOP_LOGPROBS + 2 * rank) * rows
            tl.store(entry, top_id)
            tl.store(entry + rows, (largest - logsumexp).to(tl.int32, bitcast=True))
            largest, top_id = _next_largest(logits, largest, top_id, VOCABULARY, TILE)


@triton.jit
def _sample_token(row, peak, temperature, params, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    """A token's score is `(logit - peak) / temperature`, and its weight the exponential of that."""
    cut = tl.zeros((), tl.float32) + _MIN_SCORE
    top_k, top_p, min_p = tl.load(params + TOP_K), _float(params + TOP_P), _float(params + MIN_P)
    if top_k > 0:
        cut = _find_cut(row, peak, temperature, cut, top_k.to(tl.float32), True, VOCABULARY, TILE)
    if top_p < 1:
        _, total, _, _ = _tally(row, peak, temperature, cut, VOCABULARY, TILE)
        cut = _find_cut(row, peak, temperature, cut, top_p * total, False, VOCABULARY, TILE)
    if min_p > 0:
        cut = tl.maximum(cut, tl.minimum(tl.log(min_p), 0.0))
    _, total, _, _ = _tally(row, peak, temperature, cut, VOCABULARY, TILE)

    # Find the last tile, then the last token in it, with nonzero weight that starts at or before
    # the target. This way, rounding error can never select a token that was filtered out.
    rest = _float(params + UNIFORM) * total
    chosen, chosen_rest = tl.zeros((), tl.int32), rest
    for first in range(0, VOCABULARY, TILE):
        scores = _scores(row, first, peak, temperature, VOCABULARY, TILE)
        weight = tl.sum(tl.where(scores >= cut, tl.exp(scores), 0.0))
        reached = (weight > 0) & (rest >= 0)
        chosen, chosen_rest = tl.where(reached, first, chosen), tl.where(reached, rest, chosen_rest)
        rest -= weight
    scores = _scores(row, chosen, peak, temperature, VOCABULARY, TILE)
    weights = tl.where(scores >= cut, tl.exp(scores), 0.0)
    candidates = (weights > 0) & (tl.cumsum(weights, 0) - weights <= chosen_rest)
    return chosen + tl.max(tl.where(candidates, tl.arange(0, TILE), 0))


@triton.jit
def _find_cut(
    row,
    peak,
    temperature,
    low,
    wanted,
    BY_COUNT: tl.constexpr,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
):
    """The highest score cutoff that keeps `wanted` tokens (top-k) or weight (top-p)."""
    high = tl.zeros((), tl.float32)
    # Both bounds snap to actual scores, so the bisection ends as soon as one score is left.
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle > low, middle, high)
        count, total, lowest_in, highest_out = _tally(
            row, peak, temperature, middle, VOCABULARY, TILE
        )
        enough = (count if BY_COUNT else total) >= wanted
        low, high = tl.where(enough, lowest_in, low), tl.where(enough, high, highest_out)
    return low


@triton.jit
def _scores(row, first, peak, temperature, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    ids = first + tl.arange(0, TILE)
    return (tl.load(row + ids, ids < VOCABULARY, -_INFINITY).to(tl.float32) - peak) / temperature


@triton.jit
def _tally(row, peak, temperature, cut, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    """The count and weight of the scores from `cut` up, and the nearest score on each side."""
    count, total = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
    lowest_in, highest_out = count + _INFINITY, count - _INFINITY
    for first in range(0, VOCABULARY, TILE):
        scores = _scores(row, first, peak, temperature, VOCABULARY, TILE)
        kept = scores >= cut
        count += kept.to(tl.float32)
        total += tl.where(kept, tl.exp(scores), 0.0)
        lowest_in = tl.minimum(lowest_in, tl.where(kept, scores, _INFINITY))
        highest_out = tl.maximum(highest_out, tl.where(kept, -_INFINITY, scores))
    return tl.sum(count), tl.sum(total), tl.min(lowest_in), tl.max(highest_out)


@triton.jit
def _next_largest(row, after, after_id, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    """The value and id that follow `after` in descending order. Ties go to the lower id."""
    best, best_ids = tl.zeros((TILE,), tl.float32) - _INFINITY, tl.zeros((TILE,), tl.int32)
    for first in range(0, VOCABULARY, TILE):
        ids = first + tl.arange(0, TILE)
        values = tl.load(row + ids, ids < VOCABULARY, -_INFINITY).to(tl.float32)
        better = ((values < after) | ((values == after) & (ids > after_id))) & (values > best)
        best, best_ids = tl.where(better, values, best), tl.where(better, ids, best_ids)
    largest = tl.max(best)
    return largest, tl.min(tl.where(best == largest, best_ids, VOCABULARY))


@triton.jit
def _all_finite(row, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    bad = tl.zeros((TILE,), tl.int32)
    for first in range(0, VOCABULARY, TILE):
        ids = first + tl.arange(0, TILE)
        values = tl.load(row + ids, ids < VOCABULARY, 0.0).to(tl.float32)
        bad |= tl.where(tl.abs(values) < _INFINITY, 0, 1)
    return tl.max(bad) == 0
