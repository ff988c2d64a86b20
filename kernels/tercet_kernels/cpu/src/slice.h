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

// Up to kSlice inputs of one panel, or of one strip. Columns count from its first output.
struct WeightSlice {
  const Matrix& matrix;
  int first_output, columns, first_input, inputs;
  Strips strips;  // with one strip its stride is 0, so that no other strip is prefetched

  INLINE WeightSlice(const Matrix& whole, int output, int its_columns, int input)
      : matrix(whole),
        first_output(output),
        columns(its_columns),
        first_input(input),
        inputs(lesser(kSlice, whole.inputs - input)),
        strips{words_of(whole, output) + word_count(input, whole.format) * kStrip,
               columns == kPanel ? words_of(whole, kStrip) - whole.words : 0} {}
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
