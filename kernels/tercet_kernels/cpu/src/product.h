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
    return fma_in_place((Floats)a, (Floats)b, sum);
  }
};

// Four uint8 times four int16. The sums are int32, in the bits of floats.
struct Int16Math {
  using Left = int16_t;
  static constexpr int kPerWord = 4, kParts = 2;

  // `v` holds integers. Of each four, the even ones come first, as `right_part` takes the bytes.
  static INLINE void store_left(Left* out, Floats v) {
    const auto bits = (Bits)(v + kRounder);
#if defined(VARIANT_avx2)  // GCC would take the lanes out one by one
    const __m256i quads = _mm256_shuffle_epi8((__m256i)bits, _mm256_set1_epi64x(0x0d0c050409080100));
    const __m256i joined = _mm256_permute4x64_epi64(quads, 8);
    memcpy(out, &joined, 2 * kLanes);
#else
    Bits ordered;
    UNROLL for (int i = 0; i < kLanes; ++i) ordered[i] = bits[i / 4 * 4 + i % 2 * 2 + i / 2 % 2];
    const auto halves = __builtin_convertvector(ordered, Halves);
    memcpy(out, &halves, sizeof halves);
#endif
  }
  static INLINE Bits left_part(const Left* left, int part) {
    uint32_t both;
    memcpy(&both, left + 2 * part, sizeof both);
    return Bits{} + both;
  }
  static INLINE Bits right_part(Bits words, int part) {
    return part ? (Bits)((ShortBits)words >> 8) : masked<0x00ff00ff>(words);
  }
  static INLINE Floats add_product(Bits a, Bits b, Floats sum) {
    return dot_add_shorts(a, b, sum);
  }
};

// sums[rows, columns] = (or +=) left[rows, K] * right[K, columns], where K takes `words` words.
//
// The right-hand side is stored in runs of `Right::kRunWords` words along K, with `right.stride`
// between words. `right.at(run, column)` is the address of a run's first word for that column.
// `right.prefetch(column, lines, word)` is called as a tile reads that many cache lines of a word,
// from that column on, to prefetch as many later ones.
template <int LeftStride, class Math = Bfloat16Math>
struct Matmul {
  const typename Math::Left* left;
  int words;
  float* sums;
  int sums_stride;
  bool accumulate;

  template <int Rows, int Vectors>
  INLINE void load_sums(Floats (&tile)[Rows][Vectors], int column) const {
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < Vectors; ++v)
        tile[r][v] = accumulate ? load(sums + column + r * sums_stride + v * kLanes) : Floats{};
  }

  template <int Rows, int Vectors>
  INLINE void store_sums(const Floats (&tile)[Rows][Vectors], int column) const {
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < Vectors; ++v)
        store(sums + column + r * sums_stride + v * kLanes, tile[r][v]);
  }
};

// Adds the products of one word along K, which is at `starts[vector] + offset`, to a tile's sums.
// One or two rows' operands are held in registers. With more, a few vectors of weights are.
template <class Math, int LeftStride, int Rows, int Vectors>
INLINE void add_word(const typename Math::Left* left, const uint32_t* const (&starts)[Vectors],
                     ptrdiff_t offset, Floats (&sums)[Rows][Vectors]) {
  UNROLL for (int part = 0; part < Math::kParts; ++part) {
    if (part > 0) forget_loads();
    if constexpr (Rows <= 2 && Rows < Vectors) {
      Bits held[Rows];
      UNROLL for (int r = 0; r < Rows; ++r) held[r] = Math::left_part(left + r * LeftStride, part);
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const Bits weight = Math::right_part(load_bits(starts[v] + offset), part);
        UNROLL for (int r = 0; r < Rows; ++r)
          sums[r][v] = in_order(Math::add_product(held[r], weight, sums[r][v]));
      }
    } else {
      constexpr int kHeld = lesser(Vectors, kRegisters / 8);
      UNROLL for (int first = 0; first < Vectors; first += kHeld) {
        if (first > 0) forget_loads();
        Bits held[kHeld];
        UNROLL for (int v = 0; v < kHeld; ++v)
          held[v] = Math::right_part(load_bits(starts[first + v] + offset), part);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Bits operand = Math::left_part(left + r * LeftStride, part);
          UNROLL for (int v = 0; v < kHeld; ++v)
            sums[r][first + v] = in_order(Math::add_product(operand, held[v], sums[r][first + v]));
        }
      }
    }
  }
}

// One tile, whose accumulators stay in registers.
template <int Rows, int Vectors, int LeftStride, class Math, class Right>
INLINE void matmul_tile(const Matmul<LeftStride, Math>& p, Right& right, int column) {
  Floats sums[Rows][Vectors];
  p.load_sums(sums, column);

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
      right.prefetch(column, Vectors * kLanes / kPadding, word);
      add_word<Math, LeftStride>(left, starts, word * right.stride, sums);
      left += Math::kPerWord;
    } while (++word < lesser(rest, Right::kRunWords));
  } while ((rest -= Right::kRunWords) > 0);
  p.store_sums(sums, column);
}

// A function of its own, because inside a larger one GCC spills the loop's registers.
template <int Rows, int LeftStride, class Math, class Right>
NOINLINE void matmul_rows(int columns, const Matmul<LeftStride, Math>& args, const Right& from) {
  // Copied here, as to pass them by value stalls on loads that are wider than their stores.
  const Matmul<LeftStride, Math> p = args;
  Right right = from;
  // Six sums would wait for each other's FMAs, and AVX2 has just the registers for twelve.
  constexpr bool is_tight = kLanes == 8 && Rows == 3;
  constexpr int wide = is_tight ? 4 : tile_vectors(Rows, kPanel);
  constexpr int narrow = tile_vectors(Rows, kPadding);
  int column = 0;
  for (; wide > narrow && column + wide * kLanes <= columns; column += wide * kLanes)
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
