// The part of a weight that a task multiplies its rows by at a time.
#pragma once

#include "simd.h"

namespace tercet {
namespace {

// A panel's words, or a copy of some of them in the same layout.
struct Strips {
  const uint32_t* words;  // of the first strip
  ptrdiff_t stride;

  // This column's first word. The others follow, kStrip apart.
  INLINE const uint32_t* at(unsigned column) const {
    return words + column / kStrip * stride + column % kStrip;
  }

  INLINE void prefetch(int first_word, int count) const {
    for (int word = first_word; word < first_word + count; ++word)
      UNROLL for (int strip = 0; strip < kStrips; ++strip)
        prefetch_line(words + strip * stride + word * kStrip);
  }
};

// Room for a slice's weights, when they are unpacked to `Words` words for each output.
template <int Words>
struct UnpackedSlice {
  alignas(64) uint32_t words[kStrips][Words][kStrip];

  INLINE uint32_t* at(unsigned column, int word) {
    return &words[column / kStrip][word][column % kStrip];
  }
  INLINE Strips strips() const { return {**words, Words * kStrip}; }
};

// Up to kSlice inputs of one panel.
struct WeightSlice {
  const Matrix& matrix;
  int panel, first_input, inputs;
  Strips strips;

  INLINE WeightSlice(const Matrix& whole, int its_panel, int first)
      : matrix(whole),
        panel(its_panel),
        first_input(first),
        inputs(lesser(kSlice, whole.inputs - first)),
        strips{words_of(whole, panel * kPanel) + word_count(first, whole.format) * kStrip,
               words_of(whole, kStrip) - whole.words} {}
};

// Calls body(tile, first_row, rows). The tiles are balanced (16 rows as 6, 5, 5), because a short
// one gets little use from each load.
template <class Body>
INLINE void for_tiles(int rows, int tiles, Body body) {
  for (int tile = 0, row = 0; tile < tiles; ++tile) {
    const int height = rows / tiles + (tile < rows % tiles);
    body(tile, row, height);
    row += height;
  }
}

}  // namespace
}  // namespace tercet
