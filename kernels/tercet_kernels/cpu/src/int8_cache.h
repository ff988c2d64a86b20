// The arithmetic of an int8 KV cache, in which each token's key and value have a scale a head.
#pragma once

#include "product.h"

namespace tercet {
namespace {

// Multiplies each run of `size` values by a Hadamard matrix. That spreads a key's few large values
// over the others, so they do not coarsen its scale. Done to queries too, it multiplies scores by
// `size`, which it returns. `x` is padded to whole vectors.
INLINE int hadamard(float* x, int count) {
  const int size = count & -count;
  for (int i = 0; i < count; i += kLanes) {
    Floats v = load(x + i);
    UNROLL for (int half = 1; half < kLanes; half *= 2) {
      Floats other{};
      UNROLL for (int lane = 0; lane < kLanes; ++lane) other[lane] = v[lane ^ half];
      if (half < size) v = other + select((lane_numbers() & half) != 0, -v, v);
    }
    store(x + i, v);
  }
  for (int half = kLanes; half < size; half *= 2) {
    for (int i = 0; i < count; i += kLanes) {
      if (i & half) continue;
      const Floats a = load(x + i), b = load(x + i + half);
      store(x + i, a + b), store(x + i + half, a - b);
    }
  }
  return size;
}

// The largest magnitude. It is NaN if any value is not finite.
INLINE float finite_absmax(const float* x, int count) {
  Floats maxima{}, zeros{};
  for_vectors(count, [&](int i, int n) {
    const Floats v = load(x + i, n);
    maxima = greater(maxima, greater(v, -v)), zeros += v * 0.f;
  });
  return max_of(maxima) + sum_of(zeros);
}

// Calls put(index, byte) for each value, and returns the scale.
template <class Put>
INLINE float to_bytes(const float* x, int count, Put put) {
  const float absmax = finite_absmax(x, count), inverse = absmax > 1e-30f ? 127 / absmax : 0;
  for_vectors(count, [&](int i, int n) {
    const auto bits = (Bits)(load(x + i, n) * inverse + (kRounder + 128));
    for (int lane = 0; lane < n; ++lane) put(i + lane, uint8_t(bits[lane]));
  });
  return absmax / 127;
}

// `key` is padded to whole vectors, and is overwritten. `head` is the head's part of a block.
INLINE void store_int8(float* key, const float* value, int dim, uint32_t* head, int slot) {
  const int words = key_words(dim, true);
  auto* keys = reinterpret_cast<uint8_t*>(head + slot);
  auto* values = reinterpret_cast<uint8_t*>(head + words + slot / 4 * padded(dim)) + slot % 4;
  hadamard(key, dim);
  float scales[] = {
      to_bytes(key, dim, [&](int i, uint8_t byte) { keys[i / 4 * 4 * kBlockSize + i % 4] = byte; }),
      to_bytes(value, dim, [&](int i, uint8_t byte) { values[4 * i] = byte; })};
  // As in bfloat16, a value that is not finite becomes 0, and makes its key NaN.
  if (scales[1] != scales[1]) scales[0] = scales[1], scales[1] = 0;
  for (int i = 0; i < 2; ++i)
    memcpy(head + 2 * words + i * kBlockSize + slot, scales + i, sizeof(float));
}

// A row of a matmul's left-hand side, rounded to int16: a query, or its attention weights.
struct Int16Row {
  float scale, sum;

  // `count` is whole vectors. No value exceeds `absmax`, which becomes `largest`.
  INLINE void quantize(const float* x, int count, float absmax, float largest, int16_t* out) {
    const float inverse = absmax > 1e-30f ? largest / absmax : 0;
    Floats total{};
    for (int i = 0; i < count; i += kLanes) {
      const Floats rounded = load(x + i) * inverse + kRounder - kRounder;
      Int16Math::store_left(out + i, rounded);
      total += rounded;
    }
    scale = absmax / largest, sum = sum_of(total);
  }

  // From its matmul's sums, which count each byte 128 too high.
  INLINE Floats product(Floats sums) const {
    const auto excess = (Bits)__builtin_convertvector(splat(sum), Ints) << 7;
    return to_floats((Ints)((Bits)sums - excess)) * scale;
  }
};

}  // namespace
}  // namespace tercet
