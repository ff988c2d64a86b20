// Unpacks the codes of each integer format to one byte each. See `Quantized.codes`.
#pragma once

#include "slice.h"

namespace tercet {
namespace {

constexpr int kQuads = kGroup / 4;  // a quad is four codes, which fill a word once unpacked

// The levels of the non-linear formats, plus their center. FP4's are doubled, to be integers.
constexpr uint8_t kIq4Levels[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                    129, 141, 153, 166, 181, 197, 217, 241};
constexpr uint8_t kFp4Levels[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};
constexpr uint8_t kIq2Levels[16] = {72, 89, 107, 64, 56, 39, 21, 64};  // in eighths
constexpr uint8_t kIq3Levels[16] = {1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};

// x86 multiplies unsigned codes by signed activations. Before i8mm, ARM needs both to be signed.
#if defined(VARIANT_neon)
constexpr bool kSignedCodes = true;
#else
constexpr bool kSignedCodes = false;
#endif

// Codes that are already unpacked.
struct ByteCodes {
  static constexpr int kWords = kQuads;

  static INLINE Bits quad(const uint32_t* words, int index) {
    return load_bits(words + index * kStrip);
  }
};

template <Format F, bool = has_grid(F)>
struct Codes {
  static constexpr bool kIsFp4 = F == Format::fp4 || F == Format::nvfp4;
  static constexpr int kWords = bits_of(F);  // in a group of 32
  static constexpr int kCenter = F == Format::iq4                 ? 128
                                 : F == Format::iq2_s             ? 64
                                 : kIsFp4 || F == Format::iq3_s ? 16
                                                                  : 1 << (kWords - 1);
  // Codes below 128 are signed bytes as they are. Others lose their center if the top bit flips.
  static constexpr uint32_t kFlip = kSignedCodes && kCenter == 128 ? 0x80808080 : 0;
  // An unpacked code stands for `(code - kBias) * kUnit`.
  static constexpr int kBias = kFlip ? 0 : kCenter;
  static constexpr float kUnit = kIsFp4 ? 0.5f : F == Format::iq2_s ? 0.125f : 1;

  // For a vector of outputs. `words` is the first output's first word of the group.
  static INLINE Bits quad(const uint32_t* words, int index) {
    if constexpr (kWords == 8) return ByteCodes::quad(words, index) ^ kFlip;
    const Bits codes = plane<4>(words, index) | plane<2>(words, index) | plane<1>(words, index);
    if constexpr (F == Format::iq4) return look_up(load_table(kIq4Levels), codes) ^ kFlip;
    if constexpr (kIsFp4) return look_up(load_table(kFp4Levels), codes);
    if constexpr (F == Format::iq2_s) return look_up(load_table(kIq2Levels), codes);
    if constexpr (F == Format::iq3_s) return look_up(load_table(kIq3Levels), codes);
    return codes;
  }

  // Those of a quad's bits that are in the plane of this width, if there is one.
  template <int Width>
  static INLINE Bits plane(const uint32_t* words, int index) {
    if constexpr (!(kWords & Width)) return Bits{};
    constexpr int kBefore = kWords & -2 * Width;  // the wider planes' words, and bits
    const int word = Width == 4 ? index % 4 : index * Width / 8;
    const int place = Width == 4 ? index / 4 * 4 : index * Width % 8;
    const Bits all = load_bits(words + (kBefore + word) * kStrip);
    const Bits moved = place < kBefore ? all << (kBefore - place) : all >> (place - kBefore);
    return moved & 0x01010101u * (((1 << Width) - 1) << kBefore & 0xff);
  }

  // The slice with a byte for each code. `unpacked` holds it, unless it is stored that way.
  static INLINE Strips in_bytes(const WeightSlice& slice, UnpackedSlice<kSlice / 4>& unpacked) {
    if constexpr (kWords == 8 && !kFlip) return slice.strips;
    for (int group = 0; group * kGroup < slice.inputs; ++group) {
      for (int column = 0; column < slice.columns; column += kLanes) {
        const uint32_t* words = slice.strips.at(column) + group * kWords * kStrip;
        Bits quads[kQuads];
        UNROLL for (int i = 0; i < kQuads; ++i) quads[i] = quad(words, i);
        UNROLL for (int i = 0; i < kQuads; ++i)
          store_bits(unpacked.at(column, group * kQuads + i), quads[i]);
      }
    }
    return unpacked.strips();
  }
};

}  // namespace
}  // namespace tercet
