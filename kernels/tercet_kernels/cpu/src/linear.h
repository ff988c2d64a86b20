// Some rows times one panel of a matrix.
#pragma once

#include "product.h"

namespace tercet {
namespace {

// The panel is taken in slices that stay in the first-level cache while every tile of rows uses
// them. Each tile fetches its share of the next slice, so memory never waits for arithmetic.
constexpr int kSlicePairs = 64;

struct Slice {
  const Pair* weights;
  const Pair* ahead;
  int share_shift;  // a tile fetches 1 / 2^share_shift as much as it reads

  INLINE const Pair* at(ptrdiff_t pair, int column) const {
    return weights + pair * kPanel + column;
  }
  INLINE void prefetch(ptrdiff_t pair, int column) const {
    prefetch_line(ahead + ((pair * kPanel + column) >> share_shift));
  }
};

void linear(const Matrix& matrix, int panel, const void* operands, int rows, float* out) {
  alignas(64) float sums[kLinearRows][kPanel];
  const int pairs = pieces(matrix.inputs, 2), stride = padded(matrix.inputs);
  const int tiles = pieces(rows, kTileRows), share_shift = 31 - __builtin_clz(tiles);

  for (int pair = 0; pair < pairs; pair += kSlicePairs) {
    const int count = lesser(kSlicePairs, pairs - pair);
    const Pair* weights = matrix.panels + (size_t(panel) * pairs + pair) * kPanel;
    for (int tile = 0; tile < tiles; ++tile) {
      // Even tiles: 16 rows go as 5, 5 and 6, since a thin tile wastes its loads.
      const int row = rows * tile / tiles, end = rows * (tile + 1) / tiles;
      const Operand* left = static_cast<const Operand*>(operands) + size_t(row) * stride + 2 * pair;
      const int share = lesser(tile, (1 << share_shift) - 1) * count * kPanel >> share_shift;
      multiply(end - row, kPanel, Product{left, stride, count, sums[row], kPanel, pair > 0},
               Slice{weights, weights + kSlicePairs * kPanel + share, share_shift});
    }
  }

  const int first = panel * kPanel;
  for (int row = 0; row < rows; ++row) {
    for_vectors(lesser(kPanel, matrix.outputs - first), [&](int i, int n) {
      Floats sum = load(sums[row] + i);
      if (matrix.bias) sum += load(matrix.bias + first + i, n);
      store(out + size_t(row) * matrix.outputs + first + i, sum, n);
    });
  }
}

}  // namespace
}  // namespace tercet
