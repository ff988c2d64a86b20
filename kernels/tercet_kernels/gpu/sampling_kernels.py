"""The sampling kernels. Only `adjust` passes over the vocabulary, with many programs for each row.

It leaves a summary of each segment of 128 tokens. From those, `pick` finds the few segments that
can hold its answer. There is no sort: top-k and top-p are thresholds, found by bisection.
"""

import triton
import triton.language as tl

# Each SamplingRow is packed as PARAM_WORDS int32 words. These hold float32 bits:
TEMPERATURE, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY = map(tl.constexpr, range(6))
# These are integers; LOGPROBS is -1 for none:
SEED_LOW, SEED_HIGH, TOP_K, LOGPROBS = map(tl.constexpr, range(6, 10))
# These are the offsets in `words` of its lists, each of which ends where the next begins:
PROMPT, OUTPUT, BIAS_IDS, BIAS_VALUES, MASK, END = map(tl.constexpr, range(10, 16))
PARAM_WORDS = tl.constexpr(16)

# Results are `[columns, rows]` of int32 words. From TOP_LOGPROBS on, ids alternate with logprobs.
TOKEN, FINITE, LOGPROB, TOP_LOGPROBS = map(tl.constexpr, range(4))

# Each segment's summary. A weight is relative to the segment's maximum, as is its best score with
# Gumbel noise. The raw ones are for the logits as they came, and a raw weight is NaN if any of
# those is not finite.
_MAXIMUM, _WEIGHT, _BEST_DRAW, _RAW_MAXIMUM, _RAW_WEIGHT = map(tl.constexpr, range(5))
SUMMARY_WORDS = tl.constexpr(5)

SEGMENT = tl.constexpr(128)
_LIST_TILE = tl.constexpr(512)
_INFINITY = tl.constexpr(float("inf"))
_MIN_SCORE = tl.constexpr(-87.0)  # just above where exp() becomes subnormal in float32


@triton.jit
def _float(words):
    return tl.load(words).to(tl.float32, bitcast=True)


@triton.jit
def _has_cutoff(params):
    return (
        (tl.load(params + TOP_K) > 0) | (_float(params + TOP_P) < 1) | (_float(params + MIN_P) > 0)
    )


@triton.jit
def _gumbel(params, ids):
    """Minus the logarithm of the noise that `SamplingRow` describes."""
    low = tl.load(params + SEED_LOW).to(tl.uint32, bitcast=True).to(tl.uint64)
    high = tl.load(params + SEED_HIGH).to(tl.uint32, bitcast=True).to(tl.uint64)
    bits = (high << 32 | low) + (ids + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    top = (bits >> 33).to(tl.int32)
    u, rest = (top + 0.5) / 2.0**31, (0x7FFFFFFF - top + 0.5) / 2.0**31
    # The small ones win, and `1 - u` has lost their digits.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4)))
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(rest)))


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

    summaries += row * SUMMARY_WORDS * SEGMENTS + segment
    temperature = _float(params + TEMPERATURE)
    maximum, weight = _summary(values, tl.maximum(temperature, 1e-30))
    if (temperature > 0) & ~_has_cutoff(params):
        draws = (values - maximum[:, None]) / temperature + _gumbel(params, tokens)
        best = tl.max(tl.where(values > -_INFINITY, draws, -_INFINITY), 1)
        tl.store(summaries + _BEST_DRAW * SEGMENTS, best, segment < SEGMENTS)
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
    summaries += row * SUMMARY_WORDS * SEGMENTS + segment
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
        scaled = adjusted, peak, temperature, candidates + row * SEGMENTS
        if _has_cutoff(params):
            masses = tl.load(summaries + _WEIGHT * SEGMENTS, exists, 0.0) * tl.exp(tops)
            count, cut = _cut_off(scaled, tops, masses, params, VOCABULARY, TILE)
        else:
            draws = tops + tl.load(summaries + _BEST_DRAW * SEGMENTS, exists, 0.0)
            tl.store(candidates + row * SEGMENTS, tl.argmax(draws, 0))
            count, cut = tl.full((), 1, tl.int32), tl.full((), _MIN_SCORE, tl.float32)
            tl.debug_barrier()
        token = _draw(scaled, count, cut, params, VOCABULARY, TILE)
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
def _cut_off(scaled, tops, masses, params, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    """Lists the candidate segments. Returns their number, and the lowest score that is kept.

    A token's score is `(logit - peak) / temperature`, and its weight the exponential of that.
    `tops` has each segment's best score, and `masses` the sum of its weights.
    """
    top_k, top_p, min_p = tl.load(params + TOP_K), _float(params + TOP_P), _float(params + MIN_P)
    total = tl.sum(masses)
    _row, _peak, _temperature, candidates = scaled
    least = tl.where(min_p > 0, tl.clamp(tl.log(min_p), _MIN_SCORE, 0.0), _MIN_SCORE)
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
    return count, tl.maximum(cut, least)


@triton.jit
def _draw(scaled, count, cut, params, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    """Of the candidates' tokens from `cut` up, the one with the highest score plus noise."""
    best, token = tl.full((), -_INFINITY, tl.float32), tl.zeros((), tl.int32)
    for first in range(0, count, TILE):
        ids, scores = _listed_scores(scaled, first, count, VOCABULARY, TILE)
        draws = tl.where(scores >= cut, scores + _gumbel(params, ids), -_INFINITY)
        highest = tl.max(draws)
        token = tl.where(highest > best, tl.min(tl.where(draws == highest, ids, VOCABULARY)), token)
        best = tl.maximum(best, highest)
    return token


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
def _listed_scores(scaled, first, count, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    """The ids and scores of the tokens in `TILE` of the candidate segments."""
    index = first + tl.arange(0, TILE)[:, None]
    row, peak, temperature, candidates = scaled
    ids = tl.load(candidates + index, index < count, 0) * SEGMENT + tl.arange(0, SEGMENT)[None, :]
    logits = tl.load(row + ids, (index < count) & (ids < VOCABULARY), -_INFINITY)
    return ids, (logits - peak) / temperature


@triton.jit
def _tally(scaled, count, cut, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    """The count and weight of the scores from `cut` up, and the nearest score on each side."""
    number, total = tl.zeros((TILE, SEGMENT), tl.float32), tl.zeros((TILE, SEGMENT), tl.float32)
    lowest_in, highest_out = number + _INFINITY, number - _INFINITY
    for first in range(0, count, TILE):
        scores = _listed_scores(scaled, first, count, VOCABULARY, TILE)[1]
        kept = scores >= cut
        number += kept.to(tl.float32)
        total += tl.where(kept, tl.exp(scores), 0.0)
        lowest_in = tl.minimum(lowest_in, tl.where(kept, scores, _INFINITY))
        highest_out = tl.maximum(highest_out, tl.where(kept, -_INFINITY, scores))
    return tl.sum(number), tl.sum(total), tl.min(lowest_in), tl.max(highest_out)
