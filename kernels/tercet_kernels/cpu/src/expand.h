// Expands a slice of a compressed bfloat16 or FP8 matrix to bfloat16 pairs. See compress.h.
#pragma once

#include "floats.h"

namespace tercet {
namespace {

constexpr int kOctets = kSlice / kOctet;  // in a slice

using ExpandedSlice = UnpackedSlice<kSlice / 2>;

// Half an octet of inputs, for a vector of outputs.
struct TwoPairs {
  Bits first, second;
};

template <Format F>
struct Expander {
  static constexpr int kWords = kOctet * bits_of(F) / 32;  // of an octet
  Bits table;
  const uint32_t *exceptions, *end;

  INLINE explicit Expander(const WeightSlice& slice) {
    const Matrix& matrix = slice.matrix;
    const size_t panel = slice.first_output / kPanel;
    const uint32_t* codebook = matrix.codebooks + panel * codebook_words(matrix.inputs);
    const uint32_t* starts = codebook + kTableWords + slice.first_input / kSlice;
    table = load_table(codebook);
    exceptions = matrix.codebooks + starts[0], end = matrix.codebooks + starts[1];
    prefetch_line(starts + 32);
    prefetch_line(end + 32);
  }

  // `words` is the octet's first. `flips` are those of its exceptions, in the order of the bytes.
  INLINE TwoPairs expand(const uint32_t* words, int half, Bits flips = Bits{}) const {
    const Bits own = load_bits(words + half * kStrip);
    const Bits low = F == Format::fp8 ? own & 0xf0f0f0f0 : own;
    const Bits codes = F == Format::fp8 ? own : load_bits(words + 2 * kStrip) >> 4 * half;
    const Bits high = look_up(table, codes & 0x0f0f0f0f) ^ flips;
    return {interleave(low, high, 0), interleave(low, high, 1)};
  }
};

// It prefetches with `ahead`, as if each half of an octet were a word.
template <Format F>
NOINLINE void expand_slice(const WeightSlice& slice, const Lookahead& ahead, ExpandedSlice& out) {
  constexpr int kVectors = kStrip / kLanes;
  const Expander<F> expander(slice);
  const int octets = ceil_div(slice.inputs, kOctet);
  const ptrdiff_t step = ahead.step;
  for (int strip = 0; strip < slice.columns; strip += kStrip) {
    const uint32_t *words = slice.strips.at(strip), *next = ahead.from.at(strip);
    uint32_t* to = out.at(strip, 0);
    for (int octet = 0; octet < octets; ++octet, words += expander.kWords * kStrip) {
      UNROLL for (int half = 0; half < 2; ++half, next += step, to += 2 * kStrip) {
        prefetch_line(next);
        TwoPairs lines[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v)
          lines[v] = expander.expand(words + v * kLanes, half);
        // Stores are quickest a cache line at a time.
        UNROLL for (int v = 0; v < kVectors; ++v) store_bits(to + v * kLanes, lines[v].first);
        forget_loads();
        UNROLL for (int v = 0; v < kVectors; ++v)
          store_bits(to + kStrip + v * kLanes, lines[v].second);
        forget_loads();
      }
    }
  }
  for (const uint32_t* each = expander.exceptions; each < expander.end; ++each) {
    // The offset's bits are, from the top: the half of an octet, the four outputs, the pair, the
    // output among the four, and the input in its pair.
    const unsigned offset = *each >> 8, word = offset / 256 * 2 + offset / 8 % 2;
    const unsigned column = offset / 16 % 16 * 4 + offset / 2 % 4 - slice.first_output % kPanel;
    if (column < unsigned(slice.columns))
      *out.at(column, word) ^= (*each & 0xff) << (8 + offset % 2 * 16);
  }
}

// A slice's exceptions, laid out for a tile that expands in its registers.
class Flips {
 public:
  INLINE Flips(const uint32_t* exceptions, const uint32_t* end, int first_output)
      : first_column_(first_output % kPanel) {
    for (; exceptions < end; ++exceptions) {
      const uint32_t exception = *exceptions, offset = exception >> 8;
      const int octet = offset / sizeof words_[0];
      if (!has_any(octet))
        UNROLL for (int at = 0; at < 2 * kPanel; at += kLanes) store_bits(words_[octet] + at, Bits{});
      octets_ |= 1 << octet;
      reinterpret_cast<uint8_t*>(words_)[offset] = exception;
    }
  }

  // About one octet in ten has any, so the others are spared the work.
  INLINE bool has_any(int octet) const { return octets_ >> octet & 1; }

  INLINE Bits at(int octet, int half, int column) const {
    return load_bits(words_[octet] + half * kPanel + first_column_ + column);
  }

 private:
  alignas(64) uint32_t words_[kOctets][2 * kPanel];  // set only for the octets that have any
  unsigned octets_ = 0;                              // a bit for each
  const ptrdiff_t first_column_;
};

}  // namespace
}  // namespace tercet
