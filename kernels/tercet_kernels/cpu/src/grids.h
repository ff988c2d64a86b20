// Unpacks the formats in which four or eight weights share an index into a grid: some of GGUF's IQ.
//
// The matrix's codebook has a table of 16 levels, each plus 64, and then a word for each entry of
// the grid. Its low nibbles are 3-bit codes for a quad, and its high ones are for the next quad. A
// weight's sign bit goes above its code, which then picks its level.
#pragma once

#include "codes.h"
#include "scales.h"

namespace tercet {
namespace {

// Each lane's entry. Its index is at `indexes[lane * Stride]`. x86's own gather is slower, on
// AMD and since Intel's fix for Downfall.
template <int Stride, class Index>
INLINE Bits gather(const uint32_t* entries, const Index* indexes) {
  Bits found{};
  UNROLL for (int lane = 0; lane < kLanes; ++lane) found[lane] = entries[indexes[lane * Stride]];
  return found;
}

template <Format F>
struct Codes<F, true> {
  static constexpr int kWords = bits_of(F), kIndexWords = kWords - 1, kCenter = 64, kBias = kCenter;
  static constexpr uint32_t kFlip = 0;
  static constexpr float kUnit = 0.125f;

  static NOINLINE Strips in_bytes(const WeightSlice& slice, UnpackedSlice<kSlice / 4>& unpacked) {
    const uint32_t *codebook = slice.matrix.codebooks, *entries = codebook + kTableWords;
    const bool has_high_bits = kIndexWords == 1 && slice.matrix.high_bits.data;
    for (int group = 0; group * kGroup < slice.inputs; ++group) {
      alignas(64) uint16_t indexes[2][2 * kPanel];
      if (has_high_bits) join_indexes(slice, group, indexes);
      for (int column = 0; column < slice.columns; column += kLanes) {
        const uint32_t* words = slice.strips.at(column) + group * kWords * kStrip;
        uint32_t* quads = unpacked.at(column, group * kQuads);
        if (column % kStrip == 0)
          UNROLL for (int word = 0; word < kWords; ++word) prefetch_line(words + (32 + word) * kStrip);
        if (has_high_bits) {
          unpack(codebook, words, quads, [&](int index) {
            return gather<2>(entries, indexes[index % 2] + 2 * column + index / 2);
          });
        } else {
          unpack(codebook, words, quads, [&](int index) {
            const auto* bytes = reinterpret_cast<const uint8_t*>(words + index / 4 * kStrip);
            return gather<4>(entries, bytes + index % 4);
          });
        }
      }
    }
    return unpacked.strips();
  }

 private:
  // A group's indexes with their ninth bits: each output's first and third, and then the other two.
  static INLINE void join_indexes(const WeightSlice& slice, int group,
                                  uint16_t (&indexes)[2][2 * kPanel]) {
    const size_t row = slice.first_output / kPanel * size_t(ceil_div(slice.matrix.inputs, kGroup)) +
                       slice.first_input / kGroup + group;
    const auto* high = static_cast<const int8_t*>(slice.matrix.high_bits.data) + row * kPanel +
                       slice.first_output % kPanel;
    prefetch_line(high + 16 * kPanel);
    for (int column = 0; column < slice.columns; column += kLanes) {
      const Bits low = load_bits(slice.strips.at(column) + group * kWords * kStrip);
      const Bits ninths = (Bits)load_signed_bytes(high + column), twice = ninths << 8 | ninths << 22;
      UNROLL for (int odd = 0; odd < 2; ++odd) {
        const Bits both = (low >> 8 * odd & 0x00ff00ff) | (twice >> odd & 0x01000100);
        memcpy(indexes[odd] + 2 * column, &both, sizeof both);
      }
    }
  }

  // One group of a vector of outputs. `entries(i)` gives those of each output's index `i`.
  template <class Entries>
  static INLINE void unpack(const uint32_t* codebook, const uint32_t* words, uint32_t* quads,
                            Entries entries) {
    const Bits table = load_table(codebook), signs = load_bits(words + kIndexWords * kStrip);
    UNROLL for (int octet = 0; octet < 4; ++octet) {
      Bits codes = entries(kIndexWords * octet) | (signs << (3 - octet) & 0x88888888);
      if (kIndexWords == 2) codes |= entries(2 * octet + 1) << 4;
      UNROLL for (int half = 0; half < 2; ++half)
        store_bits(quads + (2 * octet + half) * kStrip,
                   look_up(table, codes >> 4 * half & 0x0f0f0f0f));
    }
  }
};

}  // namespace
}  // namespace tercet
