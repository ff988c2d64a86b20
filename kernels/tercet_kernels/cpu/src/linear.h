// One task of a linear layer: up to kLinearRows rows times one panel, in any weight format.
#pragma once

#include "integers.h"
#include "product.h"
#include "slice.h"

namespace tercet {
namespace {

// The prefetch distance when one tile covers all rows and the whole panel. Reads are then
// sequential, and prefetching much further ahead only disturbs the hardware prefetcher.
constexpr int kShortPrefetch = 12 * kStrip;

struct Bfloat16Format {
  static constexpr int kBits = 16, kRows = kTileRows, kDigits = 1;

  struct Slice {
    Operand operands[kSlice];
  };

  struct Right : WeightSlice {
    static constexpr int kRunPairs = kSlice / 2, stride = kStrip;
    INLINE const Pair* at(int, int column) const { return WeightSlice::at(column); }
  };

  static INLINE void convert(const float* x, Slice& out) {
    for (int i = 0; i < kSlice; i += kLanes) store_operands(out.operands + i, load(x + i));
  }

  static INLINE void add_matmul(int rows, const Slice* left, const WeightSlice& right,
                                float (*sums)[kPanel]) {
    const Matmul<kSlice> args{left->operands, ceil_div(right.inputs, 2), *sums, kPanel, true};
    matmul(rows, kPanel, args, Right{right});
  }
};

template <class Format>
void convert_row(const float* x, int width, const PackedInput& out, int row) {
  auto* slice = static_cast<typename Format::Slice*>(out.slices) + row;
  for (; width >= kSlice; x += kSlice, width -= kSlice, slice += out.rows)
    Format::convert(x, *slice);
  if (width == 0) return;
  float rest[kSlice] = {};
  memcpy(rest, x, width * sizeof(float));
  Format::convert(rest, *slice);
}

// A slice of the panel stays in L1 while every tile of rows uses it. Each tile prefetches its share
// of the next slice, so that memory reads overlap with the arithmetic.
template <class Format>
void linear(const Matrix& matrix, int panel, const PackedInput& x, int first_row, int rows,
            float* out, int out_stride) {
  constexpr int slice_words = word_count(kSlice, Format::kBits) * kStrip;  // in each strip
  alignas(64) float sums[kLinearRows][kPanel];
  memset(sums, 0, rows * sizeof sums[0]);
  const int first = panel * kPanel, tiles = ceil_div(rows, Format::kRows);
  const bool single = tiles == 1 && tile_vectors(rows * Format::kDigits, kPanel) * kLanes == kPanel;
  const auto* left = static_cast<const typename Format::Slice*>(x.slices) + first_row;
  WeightSlice right{words_of(matrix, first), words_of(matrix, kStrip) - matrix.words,
                    nullptr, 0, 0, ceil_div(kStrip, tiles)};

  for (int input = 0; input < matrix.inputs; input += kSlice) {
    right.inputs = lesser(kSlice, matrix.inputs - input);
    if (Format::kBits < 16) right.groups = groups_of(matrix, panel) + input / kGroup;
    for (int tile = 0, row = 0; tile < tiles; ++tile) {
      // Balance the tiles (16 rows as 6, 5, 5): a short tile gets little use from each load.
      const int height = rows / tiles + (tile < rows % tiles);
      right.prefetch_base = single ? kShortPrefetch : slice_words + tile * (slice_words / tiles);
      Format::add_matmul(height, left + row, right, sums + row);
      row += height;
    }
    right.words += slice_words;
    left += x.rows;
  }

  for (int row = 0; row < rows; ++row) {
    for_vectors(lesser(kPanel, matrix.outputs - first), [&](int i, int n) {
      Floats sum = load(sums[row] + i);
      if (matrix.bias) sum += load(matrix.bias + first + i, n);
      store(out + size_t(row) * out_stride + first + i, sum, n);
    });
  }
}

template <class Format>
constexpr LinearKernels kLinear = {sizeof(typename Format::Slice), convert_row<Format>,
                                   linear<Format>};

}  // namespace
}  // namespace tercet
