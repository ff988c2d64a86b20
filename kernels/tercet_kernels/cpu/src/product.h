// The one matrix product, behind both linear layers and attention.
#pragma once

#include "simd.h"

namespace tercet {
namespace {

constexpr int kTileRows = 6;

// sums[rows, columns] = (or +=) left[rows, 2 * pairs] * right[2 * pairs, columns]
//
// `right.at(pair, column)` is the address of a vector of pairs, and `right.prefetch(pair, column)`
// is called once for each cache line read, so that it can ask for one that is needed later.
struct Product {
  const Operand* left;
  int left_stride;
  int pairs;
  float* sums;
  int sums_stride;
  bool accumulate;
};

// One tile, whose sums stay in registers.
template <int Rows, int Vectors, class Right>
INLINE void multiply_tile(const Product& p, const Right& right, int column) {
  Floats sums[Rows][Vectors];
  float* out = p.sums + column;
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < Vectors; ++v)
      sums[r][v] = p.accumulate ? load(out + r * p.sums_stride + v * kLanes) : Floats{};

  for (int pair = 0; pair < p.pairs; ++pair) {
    UNROLL for (int part = 0; part < kPartsOfPair; ++part) {
      Bits weights[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) {
        if (part == 0 && v * kLanes % kPadding == 0) right.prefetch(pair, column + v * kLanes);
        memcpy(&weights[v], right.at(pair, column + v * kLanes), sizeof(Bits));
        weights[v] = weight_part(weights[v], part);
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        Bits operand =
            operand_part(p.left + ptrdiff_t(r) * p.left_stride + 2 * ptrdiff_t(pair), part);
        UNROLL for (int v = 0; v < Vectors; ++v)
          sums[r][v] = multiply_add(operand, weights[v], sums[r][v]);
      }
    }
  }

  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < Vectors; ++v)
      store(out + r * p.sums_stride + v * kLanes, sums[r][v]);
}

// The widest tile whose sums fit in registers.
constexpr int tile_vectors(int rows, int columns) {
  int vectors = columns / kLanes;
  while (rows * vectors > kSumRegisters) vectors /= 2;
  return vectors;
}

// `rows` is at most kTileRows, and `columns` is a multiple of kPadding.
template <int Rows = kTileRows, class Right>
void multiply(int rows, int columns, const Product p, const Right right) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply<Rows - 1>(rows, columns, p, right);
  }
  constexpr int wide = tile_vectors(Rows, kPanel), narrow = tile_vectors(Rows, kPadding);
  int column = 0;
  for (; column + wide * kLanes <= columns; column += wide * kLanes)
    multiply_tile<Rows, wide>(p, right, column);
  for (; column < columns; column += narrow * kLanes) multiply_tile<Rows, narrow>(p, right, column);
}

INLINE void prefetch_line(const void* address) { __builtin_prefetch(address, 0, 2); }

void to_operands(const float* x, int width, void* operands) {
  auto* out = static_cast<Operand*>(operands);
  memset(out + padded(width) - kPadding, 0, kPadding * sizeof(Operand));
  for_vectors(width, [&](int i, int n) { store_operands(out + i, load(x + i, n)); });
}

}  // namespace
}  // namespace tercet
