// Attention's online softmax.
#pragma once

#include "product.h"

namespace tercet {
namespace {

constexpr float kLog2E = 1.44269504f, kLn2 = 0.69314718f;

// 2^x with a relative error of 1e-4, far below that of bfloat16 keys. Exactly 0 below -127.
INLINE Floats fast_exp2(Floats x) {
  const Floats bounded = greater(splat(-127), x), shifted = bounded + (kRounder + 127);
  const Floats r = bounded - (shifted - (kRounder + 127));
  Floats series = fma(splat(0.05517166f), r, splat(0.24261113f));
  series = fma(fma(series, r, splat(0.69326099f)), r, splat(0.99992807f));
  return series * (Floats)((Bits)shifted << 23);
}

// One query's running softmax, in base 2: a weight is 2^(score - shift), and `total` is their sum.
template <class Math>
struct OnlineSoftmax {
  Floats total{};
  float shift = -1e30f;  // finite, as a whole KV tile may be masked

  // Masks a KV tile's scores outside [begin, end), and makes room for the others.
  INLINE void raise_shift(float* scores, int count, int begin, int end, float* sums, int width) {
    for (int i = 0; i < lesser(begin, count); i += kLanes)
      store(scores + i, select(lane_numbers() < begin - i, splat(-kInfinity), load(scores + i)));
    for (int i = end < 0 ? 0 : end / kLanes * kLanes; i < count; i += kLanes)
      store(scores + i, select(lane_numbers() < end - i, load(scores + i), splat(-kInfinity)));
    Floats maxima = load(scores);
    for (int i = kLanes; i < count; i += kLanes) maxima = greater(maxima, load(scores + i));
    // Any shift that avoids overflow gives the same softmax, so rescale only for a much larger max.
    if (const float tile_max = max_of(maxima); tile_max > shift + 16) {
      const Floats factor = exp(splat((shift - tile_max) * kLn2));
      total *= factor;
      for (int i = 0; i < width; i += kLanes) store(sums + i, load(sums + i) * factor);
      shift = tile_max;
    }
  }

  // After that, calls put(index, weights) for each vector of the scores.
  template <class Put>
  INLINE void weigh(const float* scores, int count, Put put) {
    const Floats shifts = splat(shift);
    Floats sum = total;
    for (int i = 0; i < count; i += kLanes) {
      const Floats score = load(scores + i) - shifts;
      const Floats weight = Math::kPerWord == 1 ? exp(score * kLn2) : fast_exp2(score);
      sum += weight;
      put(i, weight);
    }
    total = sum;
  }
};

}  // namespace
}  // namespace tercet
