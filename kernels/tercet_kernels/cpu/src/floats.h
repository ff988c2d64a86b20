// Matmul with float32, bfloat16 or FP8 weights.
#pragma once

#include "product.h"
#include "scales.h"

namespace tercet {
namespace {

// The prefetch distance, in words, when one tile covers all rows and the whole panel. Reads are
// then sequential, and prefetching much further ahead only disturbs the hardware prefetcher.
constexpr int kShortPrefetch = 12;

// The right-hand side of `matmul`. Reading it prefetches later weights at an even rate.
struct FloatStrips {
  static constexpr int kRunWords = kSlice, stride = kStrip;
  Strips strips;
  // Reading word w of a strip prefetches the one at `prefetch_base + w * prefetch_step`.
  ptrdiff_t prefetch_base, prefetch_step;

  INLINE const uint32_t* at(int, int column) const { return strips.at(column); }
  INLINE void prefetch(const uint32_t* start, ptrdiff_t word) const {
    prefetch_line(start + prefetch_base + word * prefetch_step);
  }
};

INLINE float read_bfloat16(const Pair* pairs, int index) {
  const Pair pair = pairs[index / 2 * kStrip], bits = index % 2 ? pair & 0xffff0000 : pair << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

template <class Math>
struct FloatWeights {
  struct Input {
    typename Math::Left operands[kSlice];
  };

  static INLINE float outlier_bound(const float*, int) { return kInfinity; }

  static INLINE void convert(const float* x, float, Input& out) {
    for (int i = 0; i < kSlice; i += kLanes) Math::store_left(out.operands + i, load(x + i));
  }

  static INLINE void add_matmul(int rows, const Input* left, const WeightSlice& slice,
                                float (*sums)[kPanel]) {
    constexpr int words = kSlice / Math::kPerWord * kStrip;  // in each strip
    const int tiles = ceil_div(rows, kTileRows);
    const bool single = tiles == 1 && tile_vectors(rows, slice.columns) * kLanes == slice.columns;
    for_tiles(rows, tiles, [&](int tile, int row, int height) {
      const int ahead = single ? kShortPrefetch * kStrip : words + tile * (words / tiles);
      const Matmul<kSlice, Math> args{left[row].operands, ceil_div(slice.inputs, Math::kPerWord),
                                      sums[row], kPanel, true};
      matmul(height, slice.columns, args,
             FloatStrips{slice.strips, ahead, ceil_div(kStrip, tiles)});
    });
  }

  static INLINE void read(const WeightSlice& slice, int column, float* out) {
    const uint32_t* words = slice.strips.at(column);
    for (int i = 0; i < slice.inputs; ++i) {
      if (Math::kPerWord == 2) out[i] = read_bfloat16(words, i);
      else memcpy(out + i, words + i * kStrip, sizeof(float));
    }
  }
};

using Bfloat16Weights = FloatWeights<Bfloat16Math>;

// Each slice is widened to bfloat16, which holds every FP8 value. Its product is then scaled.
struct Fp8Weights : Bfloat16Weights {
  static constexpr int kWords = kSlice / 4;
  // Widened values are this many times too small, so that a subnormal one's bits fit in a byte.
  static constexpr float kShortfall = 0x1p60f;
  using Widened = UnpackedSlice<kSlice / 2>;

  struct Unprefetched : FloatStrips {
    INLINE void prefetch(const Pair*, ptrdiff_t) const {}
  };

  // From the high byte of each 16-bit lane.
  static INLINE Bits to_pairs(ShortBits lanes) {
    static constexpr uint8_t kSubnormals[16] = {0, 232, 236, 238, 240, 241, 242, 243};
    const ShortBits magnitude = lanes >> 8 & 0x7f;
    const ShortBits subnormal = (ShortBits)look_up(kSubnormals, (Bits)magnitude) << 5;
    const ShortBits normal = (magnitude << 4) + (60 << 7);
    return (Bits)(((Shorts)magnitude < 8 ? subnormal : normal) | (lanes & 0x8000));
  }

  // A word has its first pair of codes in its even bytes, and its second in the odd ones.
  static INLINE void widen(const WeightSlice& slice, bool prefetches, Widened& out) {
    for (int word = 0; word < word_count(slice.inputs, Format::fp8); ++word) {
      if (prefetches) slice.strips.prefetch(word + kWords, 1);
      UNROLL for (int column = 0; column < kPanel; column += kLanes) {
        if (column == slice.columns) break;
        const auto codes = (ShortBits)load_bits(slice.strips.at(column) + word * kStrip);
        store_bits(out.at(column, 2 * word), to_pairs(codes << 8));
        store_bits(out.at(column, 2 * word + 1), to_pairs(codes));
      }
    }
  }

  static INLINE void add_scaled(int rows, int columns, const float (*products)[kPanel],
                                const SliceScales& scales, float (*sums)[kPanel]) {
    for (int row = 0; row < rows; ++row) {
      UNROLL for (int at = 0; at < kPanel; at += kLanes) {
        if (at == columns) break;
        const Floats product = load(products[row] + at) * kShortfall;
        store(sums[row] + at, fma(product, load(*scales.scales + at), load(sums[row] + at)));
      }
    }
  }

  static INLINE void add_matmul(int rows, const Input* left, const WeightSlice& slice,
                                float (*sums)[kPanel]) {
    const int tiles = ceil_div(rows, kTileRows), share = ceil_div(kWords, tiles);
    Widened widened;
    SliceScales scales;
    widen(slice, tiles == 1, widened);
    scales.read(slice, kSlice, 0);
    for_tiles(rows, tiles, [&](int tile, int row, int height) {
      if (tiles > 1) slice.strips.prefetch(kWords + tile * share, share);
      alignas(64) float products[kTileRows][kPanel];
      const Matmul<kSlice> args{left[row].operands, ceil_div(slice.inputs, 2), *products, kPanel,
                                false};
      matmul(height, slice.columns, args, Unprefetched{{widened.strips(), 0, 0}});
      add_scaled(height, slice.columns, products, scales, sums + row);
    });
  }

  static INLINE void read(const WeightSlice& slice, int column, float* out) {
    Widened widened;
    SliceScales scales;
    widen(slice, false, widened);
    scales.read(slice, kSlice, 0);
    for (int i = 0; i < slice.inputs; ++i)
      out[i] = read_bfloat16(widened.at(column, 0), i) * kShortfall * scales.scales[0][column];
  }
};

}  // namespace
}  // namespace tercet
