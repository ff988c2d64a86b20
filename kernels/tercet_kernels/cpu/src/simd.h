// What differs between instruction sets: the vector width, and a matmul's multiply-add.
#pragma once

#include <cstring>

#include "kernels.h"

#if defined(VARIANT_neon)
#include <arm_neon.h>
#elif !defined(VARIANT_portable)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

namespace tercet {
namespace {

#if defined(__AVX512BW__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(VARIANT_avx2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(VARIANT_neon)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Floats __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));
typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));
typedef uint16_t ShortBits __attribute__((vector_size(kLanes * 4)));

constexpr float kInfinity = __builtin_inff();
// Adding 1.5 * 2^23 rounds a float to an integer, and leaves that integer in the low bits.
constexpr float kRounder = 12582912.f;

constexpr int lesser(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }

// The widest matmul tile, in vectors, whose accumulators fit in registers along with its inputs.
constexpr int tile_vectors(int rows, int columns) {
  int vectors = columns / kLanes;
#if defined(VARIANT_neon)  // no multiply takes its weights from memory, so they all need registers
  vectors = lesser(vectors, rows <= 2 ? 8 : 4);
#endif
  while (rows * vectors + lesser(vectors, 4) + 2 > kRegisters) vectors /= 2;
  return vectors;
}

// Makes later code load its values afresh. On ARM, compilers would rather keep them, and spill sums.
INLINE void forget_loads() {
#if defined(VARIANT_neon)
  asm volatile("" ::: "memory");
#endif
}

// Has a sum computed where the source says. On ARM, Clang would put it off, and spill its inputs.
INLINE Floats in_order(Floats sum) {
#if defined(VARIANT_neon) && defined(__clang__)
  asm volatile("" : "+w"(sum));
#endif
  return sum;
}

INLINE void prefetch_line(const void* address) { __builtin_prefetch(address, 0, 2); }

INLINE Floats splat(float x) { return x - Floats{}; }

INLINE Floats load(const float* x, int count = kLanes, float rest = 0) {
  Floats v = splat(rest);
  memcpy(&v, x, count * sizeof(float));
  return v;
}

INLINE Bits load_bits(const uint32_t* x) {
  Bits v;
  memcpy(&v, x, sizeof v);
  return v;
}

INLINE void store(float* x, Floats v, int count = kLanes) { memcpy(x, &v, count * sizeof(float)); }

INLINE void store_bits(uint32_t* x, Bits v) { memcpy(x, &v, sizeof v); }

// Calls body(offset, count) along a row. The count is a constant in every call but the last.
template <class Body>
INLINE void for_vectors(int width, Body body) {
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) body(i, kLanes);
  if (i < width) body(i, width - i);
}

INLINE Floats select(Ints mask, Floats yes, Floats no) { return mask ? yes : no; }
INLINE Floats greater(Floats a, Floats b) { return a > b ? a : b; }

INLINE Ints lane_numbers() {
  Ints numbers{};
  UNROLL for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// Replaces each byte, which is below 16, with that entry of the table.
INLINE Bits look_up(const uint8_t (&table)[16], Bits indexes) {
#if defined(__AVX512BW__)
  const __m512i all = _mm512_maskz_broadcast_i32x4(0xffff, _mm_loadu_si128((const __m128i*)table));
  return (Bits)_mm512_shuffle_epi8(all, (__m512i)indexes);
#elif defined(VARIANT_avx2)
  const __m256i all = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table));
  return (Bits)_mm256_shuffle_epi8(all, (__m256i)indexes);
#elif defined(VARIANT_neon)
  return (Bits)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indexes);
#else
  typedef uint8_t Bytes __attribute__((vector_size(kLanes * 4)));
  Bytes bytes = (Bytes)indexes;
  UNROLL for (int i = 0; i < kLanes * 4; ++i) bytes[i] = table[bytes[i] & 15];
  return (Bits)bytes;
#endif
}

// The bits of the nearest bfloat16, ties to even. NaN stays NaN.
INLINE Bits to_bfloat16(Floats x) {
  Bits bits = (Bits)x;
  return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Bits{} + 0x7fc0;
}

INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512BW__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(VARIANT_avx2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(VARIANT_neon)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

#if defined(VARIANT_avx512bf16)

using Operand = uint16_t;  // an element of a matmul's left-hand side: here bfloat16

INLINE void store_operands(Operand* out, Floats v) {
  auto rounded = _mm512_cvtneps_pbh(v);
  memcpy(out, &rounded, sizeof rounded);
}

// One instruction multiplies a pair of operands by a pair of weights, and adds both products.
constexpr int kPartsOfPair = 1;

INLINE Bits weight_part(Bits pairs, int) { return pairs; }

INLINE Bits operand_part(const Operand* pair, int) {
  Pair both;
  memcpy(&both, pair, sizeof both);
  return Bits{} + both;
}

INLINE Floats multiply_add(Bits a, Bits b, Floats sum) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

#else

using Operand = float;

INLINE void store_operands(Operand* out, Floats v) { store(out, v); }

// Without bfloat16 instructions, each half of a pair is widened to float32 and takes its own FMA.
constexpr int kPartsOfPair = 2;

INLINE Bits weight_part(Bits pairs, int part) { return part ? pairs & 0xffff0000 : pairs << 16; }
INLINE Bits operand_part(const Operand* pair, int part) { return (Bits)splat(pair[part]); }
INLINE Floats multiply_add(Bits a, Bits b, Floats sum) { return fma((Floats)a, (Floats)b, sum); }

#endif

// A horizontal reduction of the lanes, in a fixed order.
template <class Combine>
INLINE float fold(Floats v, Combine combine) {
  UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    Floats other{};
    UNROLL for (int i = 0; i < kLanes; ++i) other[i] = v[i ^ half];
    v = combine(v, other);
  }
  return v[0];
}

INLINE float sum_of(Floats v) { return fold(v, [](Floats a, Floats b) { return a + b; }); }
INLINE float max_of(Floats v) { return fold(v, [](Floats a, Floats b) { return greater(a, b); }); }

// Exactly 1 at 0, and exactly 0 below -87. Inputs above 88 are clamped.
INLINE Floats exp(Floats x) {
  Floats bounded = select(x > 88.f, splat(88.f), x);
  Floats shifted = fma(bounded, splat(1.44269504f), splat(kRounder));
  Floats n = shifted - kRounder;  // x / ln 2, rounded
  Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), bounded));
  constexpr float kTaylor[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
  Floats series = splat(1.f / 720);
  UNROLL for (float term : kTaylor) series = fma(series, r, splat(term));
  Floats two_to_n = (Floats)(((Bits)shifted + 127) << 23);
  return select(x < -87.f, Floats{}, series * two_to_n);
}

}  // namespace
}  // namespace tercet
