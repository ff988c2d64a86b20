// The product with bfloat16, behind both linear layers and attention.
#pragma once

#include "simd.h"

namespace tercet {
namespace {

// sums[rows, columns] = (or +=) left[rows, 2 * pairs] * right[2 * pairs, columns]
//
// The right side lies in runs of `Right::kRunPairs` pairs, `right.stride` apart. `right.at(run,
// column)` is where a vector of columns begins a run. `right.prefetch(start, pair)` is called for
// each cache line read, so that it can ask for one that is needed later.
template <int LeftStride>
struct Product {
  const Operand* left;
  int pairs;
  float* sums;
  int sums_stride;
  bool accumulate;
};

// One tile, whose sums stay in registers.
template <int Rows, int Vectors, int LeftStride, class Right>
INLINE void multiply_tile(const Product<LeftStride>& p, Right& right, int column) {
  Floats sums[Rows][Vectors];
  float* out = p.sums + column;
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < Vectors; ++v)
      sums[r][v] = p.accumulate ? load(out + r * p.sums_stride + v * kLanes) : Floats{};

  const Operand* left = p.left;
  // Loops that might not run at all would send the sums through memory.
  int run = 0, rest = p.pairs;
  do {
    const Pair* starts[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v)
      starts[v] = right.at(run, column + v * kLanes / kPadding * kPadding) + v * kLanes % kPadding;
    ++run;
    ptrdiff_t pair = 0;
    do {
      UNROLL for (int v = 0; v < Vectors; v += kPadding / kLanes) right.prefetch(starts[v], pair);
      UNROLL for (int part = 0; part < kPartsOfPair; ++part) {
        Bits weights[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v)
          weights[v] = weight_part(load_bits(starts[v] + pair * right.stride), part);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Bits operand = operand_part(left + r * LeftStride, part);
          UNROLL for (int v = 0; v < Vectors; ++v)
            sums[r][v] = multiply_add(operand, weights[v], sums[r][v]);
        }
      }
      left += 2;
    } while (++pair < lesser(rest, Right::kRunPairs));
  } while ((rest -= Right::kRunPairs) > 0);

  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < Vectors; ++v)
      store(out + r * p.sums_stride + v * kLanes, sums[r][v]);
}

// `rows` is at most kTileRows, and `columns` is a multiple of kPadding.
template <int Rows = kTileRows, int LeftStride, class Right>
void multiply(int rows, int columns, const Product<LeftStride> p, Right right) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply<Rows - 1>(rows, columns, p, right);
  }
  constexpr int wide = tile_vectors(Rows, kPanel), narrow = tile_vectors(Rows, kPadding);
  int column = 0;
  for (; column + wide * kLanes <= columns; column += wide * kLanes)
    multiply_tile<Rows, wide>(p, right, column);
  for (; column < columns; column += narrow * kLanes) multiply_tile<Rows, narrow>(p, right, column);
}

}  // namespace
}  // namespace tercet
