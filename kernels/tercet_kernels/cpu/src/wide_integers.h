// Matmul with weights of 8 bits, where int8 products would overflow their 16-bit sums.
//
// Those processors multiply int16 pairs into 32 bits, so activations get 16 bits too. That is fine
// enough to need no second pass for outliers.
#pragma once

#include "floats.h"
#include "integers.h"

namespace tercet {
namespace {

struct WideSlice {
  static constexpr int kGroups = kSlice / kGroup;
  int16_t values[kSlice];
  int32_t starting_sums[kGroups];
  float scales[kGroups], sums[kGroups];
};

// Adds a slice's products to a tile of sums.
template <int Rows, int Vectors>
INLINE void add_wide_tile(const WideSlice* left, Strips bytes, int groups, const SliceScales& scales,
                          int column, Lookahead ahead, float (*sums)[kPanel]) {
  constexpr int kLeftStride = sizeof(WideSlice) / sizeof(int16_t);
  for (int group = 0; group < groups; ++group) {
    Floats dots[Rows][Vectors];
    const uint32_t* starts[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) {
      starts[v] = bytes.at(column + v * kLanes / kStrip * kStrip) + v * kLanes % kStrip +
                  group * kQuads * kStrip;
      UNROLL for (int r = 0; r < Rows; ++r)
        dots[r][v] = (Floats)(Ints{} + left[r].starting_sums[group]);
    }
    UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      const int word = group * kQuads + quad;
      UNROLL for (int at = 0; at < Vectors * kLanes; at += kStrip) ahead.prefetch(column + at, word);
      add_word<Int16Math, kLeftStride>(left->values + 4 * word, starts, quad * kStrip, dots);
    }
    auto add_scaled = [&](bool with_offsets) __attribute__((always_inline)) {
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats x_scale = splat(left[r].scales[group]), x_sum = splat(left[r].sums[group]);
        UNROLL for (int v = 0; v < Vectors; ++v) {
          const int at = column + v * kLanes;
          const Floats scale = load(scales.scales[group] + at) * x_scale;
          Floats sum = fma(to_floats((Ints)dots[r][v]), scale, load(sums[r] + at));
          if (with_offsets) sum = fma(load(scales.offsets[group] + at), x_sum, sum);
          store(sums[r] + at, sum);
        }
      }
    };
    scales.has_offsets ? add_scaled(true) : add_scaled(false);
  }
}

template <int Rows>
NOINLINE void add_wide_rows(int rows, const WideSlice* left, const WeightSlice& slice, Strips bytes,
                            const SliceScales& scales, const Lookahead& ahead,
                            float (*sums)[kPanel]) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return add_wide_rows<Rows - 1>(rows, left, slice, bytes, scales, ahead, sums);
  }
  constexpr int wide = tile_vectors(Rows, kPanel), narrow = tile_vectors(Rows, kStrip);
  const int groups = ceil_div(slice.inputs, kGroup);
  int column = 0;
  for (; wide > narrow && column + wide * kLanes <= slice.columns; column += wide * kLanes)
    add_wide_tile<Rows, wide>(left, bytes, groups, scales, column, ahead, sums);
  for (; column < slice.columns; column += narrow * kLanes)
    add_wide_tile<Rows, narrow>(left, bytes, groups, scales, column, ahead, sums);
}

template <Format F>
struct WideIntegerWeights {
  using Stored = Codes<F>;
  using Input = WideSlice;
  static constexpr int kInputBits = 15;
  static constexpr float kLargest = 127 * 256;  // so that what int8 holds exactly stays exact

  static INLINE float outlier_bound(const float*, int) { return kInfinity; }

  static INLINE void convert(const float* x, float, Input& out) {
    for (int group = 0; group < Input::kGroups; ++group, x += kGroup) {
      const float absmax = absmax_of(x), inverse = absmax > 1e-30f ? kLargest / absmax : 0;
      Floats total{};
      UNROLL for (int i = 0; i < kGroup; i += kLanes) {
        const Floats value = load(x + i) * inverse + kRounder - kRounder;
        Int16Math::store_left(out.values + group * kGroup + i, value);
        total += value;
      }
      const float sum = absmax < kInfinity ? sum_of(total) : 0;  // NaN is no integer
      out.starting_sums[group] = -Stored::kCenter * int(sum);
      out.scales[group] = absmax / kLargest;
      out.sums[group] = sum * out.scales[group];
    }
  }

  static INLINE void add_matmul(int rows, const Input* left, const WeightSlice& slice,
                                float (*sums)[kPanel]) {
    SliceScales scales;
    scales.read(slice, kGroup, Stored::kCenter);
    UnpackedSlice<kSlice / 4> unpacked;
    const Strips bytes = Stored::in_bytes(slice, unpacked);
    for_tiles(rows, ceil_div(rows, kTileRows), [&](int, int row, int height) {
      const Lookahead ahead =
          Lookahead::share(slice.strips, word_count(kSlice, F), row, height, rows, kSlice / 4);
      add_wide_rows<kTileRows>(height, left + row, slice, bytes, scales, ahead, sums + row);
    });
  }

  static INLINE void read(const WeightSlice& slice, int column, float* out) {
    IntegerWeights<F>::read(slice, column, out);
  }
};

}  // namespace
}  // namespace tercet
