// The matmul micro-kernel for a floating-point right-hand side: linear layers, and attention.
#pragma once

#include "simd.h"

namespace tercet {
namespace {

// How a 32-bit word of the right-hand side, which holds `kPerWord` values, is multiplied.
struct Bfloat16Math {
  using Left = Operand;
  static constexpr int kPerWord = 2, kParts = kPartsOfPair;
  static INLINE void store_left(Left* out, Floats v) { store_operands(out, v); }
  static INLINE Bits left_part(const Left* left, int part) { return operand_part(left, part); }
  static INLINE Bits right_part(Bits words, int part) { return weight_part(words, part); }
  static INLINE Floats add_product(Bits a, Bits b, Floats sum) { return multiply_add(a, b, sum); }
};

struct Float32Math {
  using Left = float;
  static constexpr int kPerWord = 1, kParts = 1;
  static INLINE void store_left(Left* out, Floats v) { store(out, v); }
  static INLINE Bits left_part(const Left* left, int) { return (Bits)splat(*left); }
  static INLINE Bits right_part(Bits words, int) { return words; }
  static INLINE Floats add_product(Bits a, Bits b, Floats sum) {
    return fma((Floats)a, (Floats)b, sum);
  }
};

// sums[rows, columns] = (or +=) left[rows, K] * right[K, columns], where K takes `words` words.
//
// The right-hand side is stored in runs of `Right::kRunWords` words along K, with `right.stride`
// between words. `right.at(run, column)` is the address of a run's first word for that column.
// `right.prefetch(start, word)` is called for each cache line read, to prefetch a later one.
template <int LeftStride, class Math = Bfloat16Math>
struct Matmul {
  const typename Math::Left* left;
  int words;
  float* sums;
  int sums_stride;
  bool accumulate;
};

// One tile, whose accumulators stay in registers.
template <int Rows, int Vectors, int LeftStride, class Math, class Right>
INLINE void matmul_tile(const Matmul<LeftStride, Math>& p, Right& right, int column) {
  Floats sums[Rows][Vectors];
  float* out = p.sums + column;
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < Vectors; ++v)
      sums[r][v] = p.accumulate ? load(out + r * p.sums_stride + v * kLanes) : Floats{};

  const auto* left = p.left;
  // do-while, because GCC spills the accumulators around a loop that might run zero times.
  int run = 0, rest = p.words;
  do {
    const uint32_t* starts[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v)
      starts[v] = right.at(run, column + v * kLanes / kPadding * kPadding) + v * kLanes % kPadding;
    ++run;
    ptrdiff_t word = 0;
    do {
      UNROLL for (int v = 0; v < Vectors; v += kPadding / kLanes) right.prefetch(starts[v], word);
      UNROLL for (int part = 0; part < Math::kParts; ++part) {
        if (part > 0) forget_loads();
        Bits weights[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v)
          weights[v] = Math::right_part(load_bits(starts[v] + word * right.stride), part);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Bits operand = Math::left_part(left + r * LeftStride, part);
          UNROLL for (int v = 0; v < Vectors; ++v)
            sums[r][v] = in_order(Math::add_product(operand, weights[v], sums[r][v]));
        }
      }
      left += Math::kPerWord;
    } while (++word < lesser(rest, Right::kRunWords));
  } while ((rest -= Right::kRunWords) > 0);

  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < Vectors; ++v)
      store(out + r * p.sums_stride + v * kLanes, sums[r][v]);
}

// A function of its own, because inside a larger one GCC spills the loop's registers.
template <int Rows, int LeftStride, class Math, class Right>
NOINLINE void matmul_rows(int columns, const Matmul<LeftStride, Math> p, Right right) {
  constexpr int wide = tile_vectors(Rows, kPanel), narrow = tile_vectors(Rows, kPadding);
  int column = 0;
  for (; column + wide * kLanes <= columns; column += wide * kLanes)
    matmul_tile<Rows, wide>(p, right, column);
  for (; column < columns; column += narrow * kLanes) matmul_tile<Rows, narrow>(p, right, column);
}

// `rows` is at most kTileRows, and `columns` is a multiple of kPadding.
template <int Rows = kTileRows, int LeftStride, class Math, class Right>
INLINE void matmul(int rows, int columns, const Matmul<LeftStride, Math>& p, const Right& right) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return matmul<Rows - 1>(rows, columns, p, right);
  }
  matmul_rows<Rows>(columns, p, right);
}

}  // namespace
}  // namespace tercet
