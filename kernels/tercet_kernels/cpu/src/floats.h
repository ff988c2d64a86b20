// Matmul with float32 or bfloat16 weights.
#pragma once

#include "product.h"
#include "slice.h"

namespace tercet {
namespace {

// The prefetch distance, in words, when one tile covers all rows and the whole panel. Reads are
// then sequential, and prefetching much further ahead only disturbs the hardware prefetcher.
constexpr int kShortPrefetch = 12;

// The later weights that a tile prefetches, at an even rate, as it goes through a slice.
struct Lookahead {
  Strips from;
  ptrdiff_t step;  // in words, for each word that the tile reads

  // The share of the next slice's `words` that falls to `count` of `all` rows, from `first`. Their
  // tile prefetches it as it reads `reads` words.
  static INLINE Lookahead share(Strips strips, int words, int first, int count, int all, int reads) {
    return {{strips.words + words * kStrip * (all + first) / all, strips.stride},
            ceil_div(words * kStrip * count, all * reads)};
  }
  static INLINE Lookahead near(Strips strips) {
    return {{strips.words + kShortPrefetch * kStrip, strips.stride}, kStrip};
  }
  INLINE void prefetch(int column, ptrdiff_t word) const {
    prefetch_line(from.at(column) + word * step);
  }
};

// The right-hand side of `matmul`.
struct FloatStrips {
  static constexpr int kRunWords = kSlice, stride = kStrip;
  Strips strips;
  Lookahead ahead;

  INLINE const uint32_t* at(int, int column) const { return strips.at(column); }
  INLINE void prefetch(int column, int lines, ptrdiff_t word) const {
    UNROLL for (int line = 0; line < lines; ++line) ahead.prefetch(column + line * kStrip, word);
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

  static constexpr int kInputBits = sizeof(typename Math::Left) == 2 ? 8 : 24;

  static INLINE float outlier_bound(const float*, int) { return kInfinity; }

  static INLINE void convert(const float* x, float, Input& out) {
    for (int i = 0; i < kSlice; i += kLanes) Math::store_left(out.operands + i, load(x + i));
  }

  static INLINE void add_matmul(int rows, const Input* left, const WeightSlice& slice,
                                float (*sums)[kPanel]) {
    constexpr int words = kSlice / Math::kPerWord;
    const int tiles = ceil_div(rows, kTileRows);
    const bool single = tiles == 1 && tile_vectors(rows, slice.columns) * kLanes == slice.columns;
    for_tiles(rows, tiles, [&](int, int row, int height) {
      const Strips strips = slice.strips;
      const Lookahead ahead = single ? Lookahead::near(strips)
                                     : Lookahead::share(strips, words, row, height, rows, words);
      const Matmul<kSlice, Math> args{left[row].operands, ceil_div(slice.inputs, Math::kPerWord),
                                      sums[row], kPanel, true};
      matmul(height, slice.columns, args, FloatStrips{strips, ahead});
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

}  // namespace
}  // namespace tercet
