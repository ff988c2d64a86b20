// Matmul with compressed bfloat16 or FP8 weights. Its sums are those of the plain bfloat16 matmul.
//
// A few rows wait for memory, so their tile expands the weights in its registers as it reads them.
// More rows expand a slice once, into L1, and multiply from there.
#pragma once

#include "expand.h"
#include "scales.h"

namespace tercet {
namespace {

// A taller tile has no registers left to expand in.
constexpr int kExpandingRows = 4;

// Adds half an octet's products to one or two vectors of a tile's sums, from the `first`.
template <int Count, int Rows, int Vectors>
INLINE void add_four_inputs(const Operand* left, TwoPairs a, TwoPairs b,
                            Floats (&sums)[Rows][Vectors], int first) {
  UNROLL for (int step = 0; step < 2 * kPartsOfPair; ++step) {
    const int pair = step / kPartsOfPair, part = step % kPartsOfPair;
    const Bits one = weight_part(pair ? a.second : a.first, part);
    const Bits other = Count == 2 ? weight_part(pair ? b.second : b.first, part) : one;
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Bits operand = operand_part(left + r * kSlice + 2 * pair, part);
      sums[r][first] = in_order(multiply_add(operand, one, sums[r][first]));
      if constexpr (Count == 2)
        sums[r][first + 1] = in_order(multiply_add(operand, other, sums[r][first + 1]));
    }
  }
}

template <int Rows, int Vectors, Format F>
INLINE void expanding_tile(const Matmul<kSlice>& p, const Expander<F>& expander, const Flips& flips,
                           Strips strips, int column) {
  constexpr int kOctetWords = Expander<F>::kWords * kStrip, kSliceWords = kOctets * kOctetWords;
  constexpr int kTogether = lesser(Vectors, 2);  // vectors, which share each load of an operand
  // A core reads four streams much faster than one. So whichever strips a tile takes, it prefetches
  // its share of the next slice from all four, or from the four quarters of a lone one.
  constexpr int kStep = kOctetWords * Vectors * kLanes / kPanel;
  constexpr int kLines = kStrips * ceil_div(kStep, kStrip), kParts = 2 * Vectors / kTogether;
  const uint32_t* ahead = strips.words + kSliceWords + column * kSliceWords / kPanel;
  const ptrdiff_t apart = strips.stride ? strips.stride : kSliceWords / kStrips;

  Floats sums[Rows][Vectors];
  p.load_sums(sums, column);
  const Operand* left = p.left;
  const uint32_t* words[Vectors * kLanes / kStrip];
  UNROLL for (int at = 0; at < Vectors * kLanes; at += kStrip)
    words[at / kStrip] = strips.at(column + at);

  auto add_octet = [&](int octet, bool has_flips) __attribute__((always_inline)) {
    UNROLL for (int part = 0; part < kParts; ++part) {
      const int half = part * kTogether / Vectors, first = part * kTogether % Vectors;
      auto expand = [&](int at) __attribute__((always_inline)) {
        return expander.expand(hide(words[at / kStrip]) + at % kStrip, half,
                              has_flips ? flips.at(octet, half, column + at) : Bits{});
      };
      const TwoPairs a = expand(first * kLanes);
      const TwoPairs b = kTogether == 2 ? expand((first + 1) * kLanes) : a;
      // Prefetches are spread over the parts, as a burst would stall.
      UNROLL for (int line = part * kLines / kParts; line < (part + 1) * kLines / kParts; ++line)
        prefetch_line(hide(ahead) + line % kStrips * apart + line / kStrips * kStrip);
      add_four_inputs<kTogether>(hide(left) + 4 * half, a, b, sums, first);
    }
  };
  int octet = 0;
  do {
    __builtin_expect(flips.has_any(octet), 0) ? add_octet(octet, true) : add_octet(octet, false);
    UNROLL for (const uint32_t*& each : words) each += kOctetWords;
    left += kOctet, ahead += kStep;
  } while (++octet * kOctet / 2 < p.words);
  p.store_sums(sums, column);
}

template <Format F, int Rows = kExpandingRows>
NOINLINE void expanding_rows(int rows, const Matmul<kSlice>& p, const WeightSlice& slice) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return expanding_rows<F, Rows - 1>(rows, p, slice);
  }
  const Expander<F> expander(slice);
  const Flips flips(expander.exceptions, expander.end, slice.first_output);
  constexpr int wide = tile_vectors(Rows, kPanel), narrow = kStrip / kLanes;
  int column = 0;
  for (; wide > narrow && column + wide * kLanes <= slice.columns; column += wide * kLanes)
    expanding_tile<Rows, wide>(p, expander, flips, slice.strips, column);
  for (; column < slice.columns; column += kStrip)
    expanding_tile<Rows, narrow>(p, expander, flips, slice.strips, column);
}

// sums += products * each output's scale. FP8 has one for each slice.
NOINLINE void add_scaled_products(int rows, const WeightSlice& slice,
                                  const float (*products)[kPanel], float (*sums)[kPanel]) {
  for_scales(slice.matrix.scales, slice, kSlice, [&](int, int at, Floats scale) {
    for (int row = 0; row < rows; ++row)
      store(sums[row] + at, fma(load(products[row] + at), scale, load(sums[row] + at)));
  });
}

template <Format F>
struct CompressedWeights : Bfloat16Weights {
  static constexpr bool kScaled = F == Format::fp8;

  static INLINE void add_matmul(int rows, const Input* left, const WeightSlice& slice,
                                float (*sums)[kPanel]) {
    alignas(64) float products[kScaled ? kTileRows : 1][kPanel];
    auto args = [&](int row) {
      return Matmul<kSlice>{left[row].operands, ceil_div(slice.inputs, 2),
                            kScaled ? *products : sums[row], kPanel, !kScaled};
    };
    if constexpr (kHasShuffle) {
      if (rows <= kExpandingRows) {
        expanding_rows<F>(rows, args(0), slice);
        if (kScaled) add_scaled_products(rows, slice, products, sums);
        return;
      }
    }
    // Expanding takes about as long as a row, and prefetches as much of the next slice.
    auto ahead = [&](int row, int height, int reads) {
      return Lookahead::share(slice.strips, word_count(kSlice, F), row, height, 1 + rows, reads);
    };
    ExpandedSlice expanded;
    expand_slice<F>(slice, ahead(0, 1, 2 * kOctets), expanded);
    for_tiles(rows, ceil_div(rows, kTileRows), [&](int, int row, int height) {
      const FloatStrips right{expanded.strips(), ahead(1 + row, height, kSlice / 2)};
      matmul(height, slice.columns, args(row), right);
      if (kScaled) add_scaled_products(height, slice, products, sums + row);
    });
  }

  static INLINE void read(const WeightSlice& slice, int column, float* out) {
    ExpandedSlice expanded;
    expand_slice<F>(slice, {slice.strips, 0}, expanded);
    SliceScales scales;
    if (kScaled) scales.read(slice, kSlice, 0);
    for (int i = 0; i < slice.inputs; ++i) {
      out[i] = read_bfloat16(expanded.at(column, 0), i);
      if (kScaled) out[i] *= scales.scales[0][column];
    }
  }
};

}  // namespace
}  // namespace tercet
