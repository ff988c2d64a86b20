// Matmul with int8 or int4 weights and int8 activations. Each group's dot product is exact.
#pragma once

#include "slice.h"

namespace tercet {
namespace {

typedef int8_t SignedBytes __attribute__((vector_size(kLanes)));
typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));

#if defined(__AVX512VNNI__)

using Dots = Ints;
constexpr bool kHasVnni = true;

// Adds four uint8 x int8 products to each lane's sum. This is inline assembly because, with the
// intrinsic, GCC reorders a tile's accumulators until they spill to memory.
INLINE Dots dot_add(Bits weights, Bits operands, Dots sums) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(operands));
  return sums;
}

INLINE Ints dot_total(Dots sums, int16_t) { return sums; }

#else

// Without VNNI, a lane is two 16-bit sums. A group's products fit only if one factor has 4 bits, so
// for int8 weights each activation is split into two base-16 digits.
using Dots = Shorts;
constexpr bool kHasVnni = false;

INLINE Dots dot_add(Bits weights, Bits operands, Dots sums) {
#ifdef VARIANT_portable
  const auto even = (Shorts)(operands << 8), odd = (Shorts)operands;
  const auto low = (Shorts)(weights & 0x00ff00ff), high = (Shorts)(weights >> 8 & 0x00ff00ff);
  return sums + low * (even >> 8) + high * (odd >> 8);
#else
  Shorts pairs;
  asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
           : "+v"(sums), "=v"(pairs) : "v"(weights), "v"(operands));
  return sums;
#endif
}

INLINE Ints dot_total(Dots sums, int16_t factor) {
#if defined(__AVX512BW__)
  return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(factor));
#elif defined(VARIANT_avx2)
  return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(factor));
#else
  return (((Ints)((Bits)sums << 16) >> 16) + ((Ints)sums >> 16)) * factor;
#endif
}

#endif

INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

INLINE Floats load_halves(const uint16_t* x) {
#if defined(__AVX512BW__)
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256((const __m256i*)x));
#elif defined(VARIANT_avx2)
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)x));
#else
  Floats floats;
  UNROLL for (int i = 0; i < kLanes; ++i) floats[i] = from_half(x[i]);
  return floats;
#endif
}

INLINE Floats load_bytes(const uint8_t* x) {
#if defined(__AVX512BW__)
  const auto wide = (Ints)_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_si128((const __m128i*)x));
#elif defined(VARIANT_avx2)
  const auto wide = (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)x));
#else
  const Ints wide = {x[0], x[1], x[2], x[3]};
#endif
  return to_floats(wide);
}

// Keeps each lane's lowest byte.
INLINE void store_bytes(int8_t* out, Floats v) {
#if defined(VARIANT_avx2)  // GCC would take the lanes out one by one
  const __m256i bytes = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
  const __m256i joined = _mm256_permutevar8x32_epi32(bytes, _mm256_set1_epi64x(4L << 32));
  memcpy(out, &joined, kLanes);
#else
  const auto bytes = __builtin_convertvector((Ints)v, SignedBytes);
  memcpy(out, &bytes, kLanes);
#endif
}

// A group of activations, quantized to int8. It has its own scale, so an outlier affects only 32.
// With two digits, a value is digits[0] + 16 * digits[1], and each digit is in [-8, 8].
template <int Digits>
struct QuantizedGroup {
  int8_t digits[Digits][kGroup];
  float scale, negative_sum;  // the negated sum of the values, for the zero point correction

  INLINE void quantize(const float* x) {
    Ints maxima{};  // compared as integers, so that NaN wins and reaches the scale
    UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      const Ints magnitude = (Ints)load(x + i) & 0x7fffffff;
      maxima = magnitude > maxima ? magnitude : maxima;
    }
    const float absmax =
        fold((Floats)maxima, [](Floats a, Floats b) { return (Ints)a > (Ints)b ? a : b; });
    const float inverse = absmax > 1e-30f ? 127 / absmax : 0;
    Floats total{};
    UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      const Floats shifted = load(x + i) * inverse + kRounder, value = shifted - kRounder;
      const Floats high = Digits == 2 ? value / 16 + kRounder : splat(kRounder);
      store_bytes(digits[0] + i, shifted - (high - kRounder) * 16);
      if (Digits == 2) store_bytes(digits[Digits - 1] + i, high);
      total += value;
    }
    scale = absmax / 127;
    negative_sum = -sum_of(total);
  }
};

template <int WeightBits>
struct QuantizedFormat {
  static constexpr int kBits = WeightBits, kGroups = kSlice / kGroup, kWords = kGroup * kBits / 32;
  static constexpr int kDigits = kBits == 8 && !kHasVnni ? 2 : 1;
  static constexpr int kRows = lesser(kTileRows, (kRegisters - 4) / 2 / kDigits);

  struct Slice {
    QuantizedGroup<kDigits> groups[kGroups];
  };

  static INLINE void convert(const float* x, Slice& out) {
    UNROLL for (int i = 0; i < kGroups; ++i) out.groups[i].quantize(x + i * kGroup);
  }

  template <int Rows = kRows>
  static void add_matmul(int rows, const Slice* left, const WeightSlice right,
                         float (*sums)[kPanel]) {
    if constexpr (Rows > 1) {
      if (rows < Rows) return add_matmul<Rows - 1>(rows, left, right, sums);
    }
    constexpr int vectors = tile_vectors(Rows * kDigits, kPanel);
    for (int group = 0; group * kGroup < right.inputs; ++group) {
      const auto* upcoming = reinterpret_cast<const char*>(right.groups + group + kGroups);
      UNROLL for (size_t at = 0; at < sizeof(GroupScales); at += 64) prefetch_line(upcoming + at);
      for (int column = 0; column < kPanel; column += vectors * kLanes)
        add_tile<Rows, vectors>(left, right, group, column, sums);
    }
  }

  template <int Rows, int Vectors>
  static INLINE void add_tile(const Slice* left, const WeightSlice& right, int group, int column,
                              float (*sums)[kPanel]) {
    const uint32_t* starts[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v)
      starts[v] = right.at(column) + v * kLanes / kStrip * right.strip_stride + v * kLanes % kStrip;
    Dots dots[Rows][Vectors][kDigits] = {};
    ROLLED for (ptrdiff_t word = 0; word < kWords; ++word) {
      UNROLL for (int v = 0; v < Vectors; v += kStrip / kLanes)
        right.prefetch(starts[v], group * kWords + word);
      UNROLL for (int half = 0; half < 8 / kBits; ++half) {
        Bits codes[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) {
          codes[v] = load_bits(starts[v] + (group * kWords + word) * kStrip);
          if (kBits == 4) codes[v] = codes[v] >> 4 * half & 0x0f0f0f0f;
        }
        UNROLL for (int r = 0; r < Rows; ++r) {
          UNROLL for (int digit = 0; digit < kDigits; ++digit) {
            uint32_t quad;
            memcpy(&quad, left[r].groups[group].digits[digit] + half * kGroup / 2 + 4 * word, 4);
            UNROLL for (int v = 0; v < Vectors; ++v)
              dots[r][v][digit] = dot_add(codes[v], Bits{} + quad, dots[r][v][digit]);
          }
        }
      }
    }

    UNROLL for (int v = 0; v < Vectors; ++v) {
      const int at = column + v * kLanes;
      const Floats scales = load_halves(right.groups[group].scales + at);
      const Floats zeros = load_bytes(right.groups[group].zeros + at);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const auto& x = left[r].groups[group];
        Ints dot = dot_total(dots[r][v][0], 1);
        if (kDigits == 2) dot += dot_total(dots[r][v][kDigits - 1], 16);
        const Floats exact = fma(zeros, splat(x.negative_sum), to_floats(dot));
        store(sums[r] + at, fma(exact, scales * x.scale, load(sums[r] + at)));
      }
    }
  }
};

}  // namespace
}  // namespace tercet
