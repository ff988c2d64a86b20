// Widens a slice's scales, zero points and mins to float32, whatever types they are stored in.
#pragma once

#include "slice.h"

namespace tercet {
namespace {

INLINE Floats from_halves(Halves halves) {
#if defined(__AVX512BW__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);
#elif defined(VARIANT_avx2)
  return _mm256_cvtph_ps((__m128i)halves);
#elif defined(VARIANT_neon)
  return vcvt_f32_f16((float16x4_t)halves);
#else
  const Bits bits = __builtin_convertvector(halves, Bits);
  const Floats finite = (Floats)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
  return select((bits & 0x7c00) == 0x7c00, splat(__builtin_nanf("")), finite);
#endif
}

INLINE Halves load_halves(const uint16_t* x) {
  Halves halves;
  memcpy(&halves, x, sizeof halves);
  return halves;
}

INLINE Ints load_signed_bytes(const int8_t* x) {
#if defined(__AVX512BW__)
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_si128((const __m128i*)x));
#elif defined(VARIANT_avx2)
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)x));
#elif defined(VARIANT_neon)
  uint32_t bytes;
  memcpy(&bytes, x, sizeof bytes);
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(bytes))));
#else
  return Ints{x[0], x[1], x[2], x[3]};
#endif
}

// Calls body(row, column, values) for the slice's rows of `scales`, which has one for every `group`
// inputs. It prefetches those of a later slice.
template <class Body>
INLINE void for_scales(const Scales& scales, const WeightSlice& slice, int group, Body body) {
  constexpr int kSlicesAhead = 6;
  const size_t panel = slice.first_output / kPanel;
  const size_t first = panel * scale_count(slice.matrix.inputs, group) + slice.first_input / group;
  const int rows = scale_count(slice.inputs, group);
  auto visit = [&](const auto* data, auto widen) __attribute__((always_inline)) {
    data += first * kPanel + slice.first_output % kPanel;
    for (int row = 0; row < rows; ++row, data += kPanel) {
      if (slice.columns == kStrip) {
        prefetch_line(data + kSlicesAhead * ceil_div(kSlice, group) * kPanel);
        UNROLL for (int at = 0; at < kStrip; at += kLanes) body(row, at, widen(data + at));
        continue;
      }
      UNROLL for (int at = 0; at < kPanel; at += 64 / sizeof *data)
        prefetch_line(data + at + kSlicesAhead * ceil_div(kSlice, group) * kPanel);
      UNROLL for (int at = 0; at < kPanel; at += kLanes) body(row, at, widen(data + at));
    }
  };
  const auto* bytes = static_cast<const int8_t*>(scales.data);
  const auto* halves = static_cast<const uint16_t*>(scales.data);
  switch (scales.type) {
    case ScaleType::float32:
      return visit(static_cast<const float*>(scales.data), [](auto* x) { return load(x); });
    case ScaleType::float16:
      return visit(halves, [](auto* x) { return from_halves(load_halves(x)); });
    case ScaleType::bfloat16:
      return visit(halves, [](auto* x) {
        return (Floats)(__builtin_convertvector(load_halves(x), Bits) << 16);
      });
    case ScaleType::int8:
      return visit(bytes, [](auto* x) { return to_floats(load_signed_bytes(x)); });
    case ScaleType::uint8:
      return visit(bytes, [](auto* x) { return to_floats(load_signed_bytes(x) & 0xff); });
    case ScaleType::float8_e8m0fnu:
      return visit(bytes, [](auto* x) { return (Floats)((load_signed_bytes(x) & 0xff) << 23); });
    case ScaleType::float8_e4m3fn:  // as a float16, its bits give 1/256 of it, even if subnormal
      return visit(bytes, [](auto* x) {
        const Bits bits = (Bits)load_signed_bytes(x) << 7 & 0xbf80;
        return from_halves(__builtin_convertvector(bits, Halves)) * 256;
      });
  }
}

// A weight is `scale * (code - center) + offset`, where `center` is the middle of the codes' range.
struct SliceScales {
  alignas(64) float scales[kSlice / (kGroup / 2)][kPanel];
  alignas(64) float offsets[kSlice / (kGroup / 2)][kPanel];
  bool has_offsets;

  NOINLINE void read(const WeightSlice& slice, int group, float center) {
    const Matrix& matrix = slice.matrix;
    alignas(64) float factors[kPanel];
    auto read_factors = [&](const Scales& super) __attribute__((always_inline)) {
      UNROLL for (int at = 0; at < kPanel; at += kLanes) store(factors + at, splat(1));
      if (!super.data) return;
      for_scales(super, slice, kSuperblock, [&](int, int at, Floats v) { store(factors + at, v); });
    };
    read_factors(matrix.super_scales);
    if (has_paired_scales(matrix.format, matrix.scales.type)) {
      const Scales bytes{matrix.scales.data, ScaleType::uint8};  // so that the type is a constant
      for_scales(bytes, slice, kGroup, [&](int row, int at, Floats v) {
        const Ints pair = __builtin_convertvector(v, Ints);
        store(scales[2 * row] + at, to_floats((pair << 1 & 30) | 1) * load(factors + at));
        store(scales[2 * row + 1] + at, to_floats(pair >> 3 | 1) * load(factors + at));
      });
    } else {
      for_scales(matrix.scales, slice, group, [&](int row, int at, Floats v) {
        store(scales[row] + at, v * load(factors + at));
      });
    }
    has_offsets = matrix.zeros.data || matrix.mins.data;
    if (matrix.zeros.data) {
      for_scales(matrix.zeros, slice, group, [&](int row, int at, Floats zeros) {
        store(offsets[row] + at, (center - zeros) * load(scales[row] + at));
      });
    } else if (matrix.mins.data) {
      read_factors(matrix.super_mins);
      for_scales(matrix.mins, slice, group, [&](int row, int at, Floats mins) {
        store(offsets[row] + at, center * load(scales[row] + at) - mins * load(factors + at));
      });
    }
  }
};

}  // namespace
}  // namespace tercet
