"""The sampling kernels. Only `adjust` passes over the vocabulary, with many programs for each row.

It leaves a summary of each segment of 128 tokens. From those, `pick` finds the few segments that
can hold its answer. There is no sort: top-k and top-p are thresholds, found by bisection.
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

# Each segment's summary. A weight is relative to the segment's maximum. The raw ones are for the
# logits as they came, and a raw weight is NaN if any of those is not finite.
_MAXIMUM, _WEIGHT, _RAW_MAXIMUM, _RAW_WEIGHT = map(tl.constexpr, range(4))
SUMMARY_WORDS = 4

SEGMENT = tl.constexpr(128)
_LIST_TILE = tl.constexpr(512)
_INFINITY = tl.constexpr(float("inf"))
_MIN_SCORE = tl.constexpr(-87.0)  # just above where exp() becomes subnormal in float32


@triton.jit
def _float(words):
    return tl.load(words).to(tl.float32, bitcast=True)


@triton.jit
def adjust(
    logits, adjusted, summaries, words,
    VOCABULARY: tl.constexpr, SEGMENTS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Copy `TILE` segments of a row to float32, and apply its penalties, bias and mask."""
    row, segment = tl.program_id(1).to(tl.int64), tl.program_id(0) * TILE + tl.arange(0, TILE)
    params, tokens = words + row * PARAM_WORDS, segment[:, None] * SEGMENT + tl.arange(0, SEGMENT)
    logits += row * VOCABULARY
    adjusted += row * VOCABULARY
    inside = tokens < VOCABULARY
    raw = tl.load(logits + tokens, inside, -_INFINITY).to(tl.float32)
    values = raw
    if tl.load(params + PROMPT) < tl.load(params + MASK):
        tl.store(adjusted + tokens, raw, inside)
        _apply_lists(logits, adjusted, words, params, tl.program_id(0), TILE * SEGMENT)
        values = tl.load(adjusted + tokens, inside, -_INFINITY, cache_modifier=".cg")
        tl.debug_barrier()
    mask = tl.load(params + MASK)
    at = mask + tokens // 32
    word = tl.load(words + at, inside & (at < tl.load(params + END)), -1)
    values = tl.where(((word >> (tokens % 32)) & 1) == 1, values, -_INFINITY)
    tl.store(adjusted + tokens, values, inside)

    summaries += row * 4 * SEGMENTS + segment
    maximum, weight = _summary(values, tl.maximum(_float(params + TEMPERATURE), 1e-30))
    raw_maximum, raw_weight = _summary(raw, 1.0)
    raw_weight += tl.sum(tl.where(inside, raw * 0, 0.0), 1)
    tl.store(summaries + _MAXIMUM * SEGMENTS, maximum, segment < SEGMENTS)
    tl.store(summaries + _WEIGHT * SEGMENTS, weight, segment < SEGMENTS)
    tl.store(summaries + _RAW_MAXIMUM * SEGMENTS, raw_maximum, segment < SEGMENTS)
    tl.store(summaries + _RAW_WEIGHT * SEGMENTS, raw_weight, segment < SEGMENTS)


@triton.jit
def _summary(values, temperature):
    maximum = tl.max(values, 1)
    scores = (values - maximum[:, None]) / temperature
    return maximum, tl.sum(tl.where(values > -_INFINITY, tl.exp(scores), 0.0), 1)


@triton.jit
def _apply_lists(logits, adjusted, words, params, part, PART_TOKENS: tl.constexpr):
    """Every program of a row reads all its lists, and changes only the tokens in its own part."""
    prompt, output = tl.load(params + PROMPT), tl.load(params + OUTPUT)
    bias_ids, bias_values = tl.load(params + BIAS_IDS), tl.load(params + BIAS_VALUES)
    penalty, presence = _float(params + REPETITION), _float(params + PRESENCE)
    entries = tl.arange(0, _LIST_TILE)
    for is_output in tl.static_range(2):
        tl.debug_barrier()
        end = bias_ids if is_output else output
        for first in range(output if is_output else prompt, end, _LIST_TILE):
            ids, own = _listed(words, first + entries, end, part, PART_TOKENS)
            # This reads the raw logit, so a token that is listed twice is penalized once.
            logit = tl.load(logits + ids, own, 0.0).to(tl.float32)
            logit = tl.where(logit > 0, logit / penalty, logit * penalty)
            tl.store(adjusted + ids, logit - presence * is_output, own)
    tl.debug_barrier()
    # Every addend for one token is the same, so the order of the atomics does not matter.
    change = tl.zeros((_LIST_TILE,), tl.float32) - _float(params + FREQUENCY)
    for first in range(output, bias_ids, _LIST_TILE):
        ids, own = _listed(words, first + entries, bias_ids, part, PART_TOKENS)
        tl.atomic_add(adjusted + ids, change, own)
    tl.debug_barrier()
    for first in range(bias_ids, bias_values, _LIST_TILE):
        ids, own = _listed(words, first + entries, bias_values, part, PART_TOKENS)
        bias = tl.load(words + first + entries + bias_values - bias_ids, own, 0)
        tl.atomic_add(adjusted + ids, bias.to(tl.float32, bitcast=True), own)
    tl.debug_barrier()


@triton.jit
def _listed(words, at, end, part, PART_TOKENS: tl.constexpr):
    ids = tl.load(words + at, at < end, 0)
    return ids, (at < end) & (ids // PART_TOKENS == part)


@triton.jit
def pick(
    logits, adjusted, summaries, candidates, words, results,
    VOCABULARY: tl.constexpr, SEGMENTS: tl.constexpr, TILE_SEGMENTS: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    params, segment = words + row * PARAM_WORDS, tl.arange(0, TILE_SEGMENTS)
    logits += row * VOCABULARY
    adjusted += row * VOCABULARY
    summaries += row * 4 * SEGMENTS + segment
    results += row
    exists = segment < SEGMENTS
    maxima = tl.load(summaries + _MAXIMUM * SEGMENTS, exists, -_INFINITY)
    raw_maxima = tl.load(summaries + _RAW_MAXIMUM * SEGMENTS, exists, -_INFINITY)
    raw_weights = tl.load(summaries + _RAW_WEIGHT * SEGMENTS, exists, 0.0)
    raw_total = tl.sum(raw_weights * tl.exp(raw_maxima - tl.max(raw_maxima)))

    peak, token, _ = _next_largest(adjusted, maxima, _INFINITY, -1, VOCABULARY)
    finite = (raw_total == raw_total) & (tl.abs(peak) < _INFINITY)
    temperature = _float(params + TEMPERATURE)
    if finite & (temperature > 0):
        tops = (maxima - peak) / temperature
        masses = tl.load(summaries + _WEIGHT * SEGMENTS, exists, 0.0) * tl.exp(tops)
        scaled = adjusted, peak, temperature, candidates + row * SEGMENTS
        token = _sample_token(scaled, tops, masses, params, VOCABULARY, TILE)
    # The next step reads this id before the host knows whether the row failed.
    token = tl.where(finite, token, 0)
    tl.store(results + TOKEN * rows, token)
    tl.store(results + FINITE * rows, finite.to(tl.int32))

    count = tl.load(params + LOGPROBS)
    if finite & (count >= 0):
        logsumexp = tl.max(raw_maxima) + tl.log(raw_total)
        logprob = tl.load(logits + token).to(tl.float32) - logsumexp
        tl.store(results + LOGPROB * rows, logprob.to(tl.int32, bitcast=True))
        largest, top_id = tl.full((), _INFINITY, tl.float32), tl.full((), -1, tl.int32)
        for rank in range(count):
            largest, top_id, raw_maxima = _next_largest(
                logits, raw_maxima, largest, top_id, VOCABULARY
            )
            entry = results + (TOP_LOGPROBS + 2 * rank) * rows
            tl.store(entry, top_id)
            tl.store(entry + rows, (largest - logsumexp).to(tl.int32, bitcast=True))


@triton.jit
def _next_largest(row, maxima, after, after_id, VOCABULARY: tl.constexpr):
    """The value and id that follow `after` in descending order, where ties go to the lower id.

    `maxima` has each segment's largest that is still to come. It is returned without this one.
    """
    largest, segment = tl.max(maxima), tl.arange(0, maxima.shape[0])
    found = tl.min(tl.where(maxima == largest, segment, maxima.shape[0]))
    ids = found * SEGMENT + tl.arange(0, SEGMENT)
    values = tl.load(row + ids, ids < VOCABULARY, -_INFINITY).to(tl.float32)
    is_next = (values == largest) & (ids > tl.where(largest < after, -1, after_id))
    token = tl.min(tl.where(is_next, ids, VOCABULARY - 1))
    to_come = (values < largest) | ((values == largest) & (ids > token))
    rest = tl.max(tl.where(to_come, values, -_INFINITY))
    return largest, token, tl.where(segment == found, rest, maxima)


@triton.jit
def _sample_token(scaled, tops, masses, params, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    """A token's score is `(logit - peak) / temperature`, and its weight the exponential of that.

    `tops` has each segment's best score, and `masses` the sum of its weights.
    """
    top_k, top_p, min_p = tl.load(params + TOP_K), _float(params + TOP_P), _float(params + MIN_P)
    uniform, total = _float(params + UNIFORM), tl.sum(masses)
    _row, _peak, _temperature, candidates = scaled
    least = tl.where(min_p > 0, tl.clamp(tl.log(min_p), _MIN_SCORE, 0.0), _MIN_SCORE)
    if (top_k > 0) | (top_p < 1) | (min_p > 0):
        cut = _lowest_cut(tops, masses, top_k, (1 - top_p) * total)
        cut = tl.where(top_k > 0, cut, tl.maximum(cut, least))
        is_listed = (tops >= cut).to(tl.int32)
        places = candidates + tl.cumsum(is_listed, 0) - 1
        tl.store(places, tl.arange(0, tops.shape[0]), is_listed == 1)
        count = tl.sum(is_listed)
        tl.debug_barrier()
        if top_k > 0:
            cut = _find_cut(scaled, count, cut, top_k.to(tl.float32), True, VOCABULARY, TILE)
            total = _tally(scaled, count, cut, VOCABULARY, TILE)[1]
        if top_p < 1:
            cut = _find_cut(scaled, count, cut, top_p * total, False, VOCABULARY, TILE)
        cut = tl.maximum(cut, least)
        rest = uniform * _tally(scaled, count, cut, VOCABULARY, TILE)[1]
        segment, within = tl.zeros((), tl.int32), rest
        for first in range(0, count, TILE):
            scores = _listed_scores(scaled, first, count, VOCABULARY, TILE)
            weights = tl.sum(tl.where(scores >= cut, tl.exp(scores), 0.0), 1)
            index, left = _find_weight(weights, rest)
            segment = tl.where(
                index >= 0, tl.load(candidates + first + index, index >= 0, 0), segment
            )
            within, rest = tl.where(index >= 0, left, within), rest - tl.sum(weights)
    else:
        cut = least
        segment, within = _find_weight(tl.where(tops >= cut, masses, 0.0), uniform * total)
    ids = segment * SEGMENT + tl.arange(0, SEGMENT)
    own = _scores(scaled, ids, ids < VOCABULARY)
    return segment * SEGMENT + _find_weight(tl.where(own >= cut, tl.exp(own), 0.0), within)[0]


@triton.jit
def _find_weight(weights, target):
    """The last nonzero weight that starts at or before the target, or -1, and the target within it.

    This way, rounding error can never select a token that was filtered out.
    """
    index, starts = tl.arange(0, weights.shape[0]), tl.cumsum(weights, 0) - weights
    is_first = index == tl.min(tl.where(weights > 0, index, weights.shape[0]))
    reached = (weights > 0) & (tl.where(is_first, 0.0, starts) <= target)
    found = tl.max(tl.where(reached, index, -1))
    return found, tl.maximum(target - tl.sum(tl.where(index == found, starts, 0.0)), 0.0)


@triton.jit
def _lowest_cut(tops, masses, top_k, spare_mass):
    """A bound on top-k's cutoff or, if there is none, on top-p's, from the summaries alone."""
    low, high = tl.full((), _MIN_SCORE, tl.float32), tl.zeros((), tl.float32)
    for _ in range(10):
        middle = (low + high) / 2
        if top_k > 0:
            is_safe = tl.sum((tops >= middle).to(tl.int32)) >= top_k
        else:  # the most that can lie below it, with room for rounding
            below = tl.sum(tl.where(tops >= middle, SEGMENT * tl.exp(middle), masses))
            is_safe = below < 0.5 * spare_mass
        low, high = tl.where(is_safe, middle, low), tl.where(is_safe, high, middle)
    return low


@triton.jit
def _find_cut(
    scaled, count, low, wanted, BY_COUNT: tl.constexpr, VOCABULARY: tl.constexpr, TILE: tl.constexpr
):
    """The highest score cutoff that keeps `wanted` tokens (top-k) or weight (top-p)."""
    high = tl.zeros((), tl.float32)
    # Both bounds snap to actual scores, so the bisection ends as soon as one score is left.
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle > low, middle, high)
        kept, total, lowest_in, highest_out = _tally(scaled, count, middle, VOCABULARY, TILE)
        enough = (kept if BY_COUNT else total) >= wanted
        low, high = tl.where(enough, lowest_in, low), tl.where(enough, high, highest_out)
    return low


@triton.jit
def _scores(scaled, ids, inside):
    row, peak, temperature, _candidates = scaled
    return (tl.load(row + ids, inside, -_INFINITY) - peak) / temperature


@triton.jit
def _listed_scores(scaled, first, count, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    """Of `TILE` of the candidate segments."""
    index = first + tl.arange(0, TILE)[:, None]
    _row, _peak, _temperature, candidates = scaled
    ids = tl.load(candidates + index, index < count, 0) * SEGMENT + tl.arange(0, SEGMENT)[None, :]
    return _scores(scaled, ids, (index < count) & (ids < VOCABULARY))


@triton.jit
def _tally(scaled, count, cut, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    """The count and weight of the scores from `cut` up, and the nearest score on each side."""
    number, total = tl.zeros((TILE, SEGMENT), tl.float32), tl.zeros((TILE, SEGMENT), tl.float32)
    lowest_in, highest_out = number + _INFINITY, number - _INFINITY
    for first in range(0, count, TILE):
        scores = _listed_scores(scaled, first, count, VOCABULARY, TILE)
        kept = scores >= cut
        number += kept.to(tl.float32)
        total += tl.where(kept, tl.exp(scores), 0.0)
        lowest_in = tl.minimum(lowest_in, tl.where(kept, scores, _INFINITY))
        highest_out = tl.maximum(highest_out, tl.where(kept, -_INFINITY, scores))
    return tl.sum(number), tl.sum(total), tl.min(lowest_in), tl.max(highest_out)
