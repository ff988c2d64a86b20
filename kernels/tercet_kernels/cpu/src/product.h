// The matmul micro-kernel for a bfloat16 right-hand side, used by linear layers and attention.
#pragma once

#include "simd.h"

namespace tercet {
namespace {

// sums[rows, columns] = (or +=) left[rows, 2 * pairs] * right[2 * pairs, columns]
//
// The right-hand side is stored in runs of `Right::kRunPairs` pairs along K, with `right.stride`
// between pairs. `right.at(run, column)` is the address of a run's first pair for that column.
// `right.prefetch(start, pair)` is called for each cache line read, to prefetch a later one.
template <int LeftStride>
struct Matmul {
  const Operand* left;
  int pairs;
  float* sums;
  int sums_stride;
  bool accumulate;
};

// One tile, whose accumulators stay in registers.
template <int Rows, int Vectors, int LeftStride, class Right>
INLINE void matmul_tile(const Matmul<LeftStride>& p, Right& right, int column) {
  Floats sums[Rows][Vectors];
  float* out = p.sums + column;
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < Vectors; ++v)
      sums[r][v] = p.accumulate ? load(out + r * p.sums_stride + v * kLanes) : Floats{};

  const Operand* left = p.left;
  // do-while, because GCC spills the accumulators around a loop that might run zero times.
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

// A function of its own, because inside a larger one GCC spills the loop's registers.
template <int Rows, int LeftStride, class Right>
NOINLINE void matmul_rows(int columns, const Matmul<LeftStride> p, Right right) {
  constexpr int wide = tile_vectors(Rows, kPanel), narrow = tile_vectors(Rows, kPadding);
  int column = 0;
  for (; column + wide * kLanes <= columns; column += wide * kLanes)
    matmul_tile<Rows, wide>(p, right, column);
  for (; column < columns; column += narrow * kLanes) matmul_tile<Rows, narrow>(p, right, column);
}

// `rows` is at most kTileRows, and `columns` is a multiple of kPadding.
template <int Rows = kTileRows, int LeftStride, class Right>
INLINE void matmul(int rows, int columns, const Matmul<LeftStride>& p, const Right& right) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return matmul<Rows - 1>(rows, columns, p, right);
  }
  matmul_rows<Rows>(columns, p, right);
}

}  // namespace
}  // namespace tercet
