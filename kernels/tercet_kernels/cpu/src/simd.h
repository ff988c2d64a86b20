// What differs between instruction sets: the vector width, and a matmul's multiply-add.
#pragma once

#include <cstring>

#include "kernels.h"

#if defined(VARIANT_neon)
#include <arm_neon.h>
#elif !defined(VARIANT_portable)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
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
typedef uint16_t Halves __attribute__((vector_size(kLanes * 2)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes * 4)));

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

// Makes later code load its values afresh. Compilers would rather keep them, and spill sums.
INLINE void forget_loads() { asm volatile("" ::: "memory"); }

// Has a sum computed where the source says. On ARM, Clang would put it off, and spill its inputs.
INLINE Floats in_order(Floats sum) {
#if defined(VARIANT_neon) && defined(__clang__)
  asm volatile("" : "+w"(sum));
#endif
  return sum;
}

// Makes the compiler forget what it has derived from a pointer or loaded through it, and would spill.
template <class T>
INLINE T* hide(T*& pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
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

#if defined(VARIANT_portable)
constexpr bool kHasShuffle = false;  // so `look_up` takes a byte at a time
#else
constexpr bool kHasShuffle = true;
#endif

// A table of 16 bytes, for `look_up`.
INLINE Bits load_table(const void* bytes) {
#if defined(__AVX512BW__)
  return (Bits)_mm512_maskz_broadcast_i32x4(0xffff, _mm_loadu_si128((const __m128i*)bytes));
#elif defined(VARIANT_avx2)
  return (Bits)_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)bytes));
#else
  return load_bits(static_cast<const uint32_t*>(bytes));
#endif
}

// Replaces each byte, which is below 16, with that entry of the table.
INLINE Bits look_up(Bits table, Bits indexes) {
#if defined(__AVX512BW__)
  return (Bits)_mm512_shuffle_epi8((__m512i)table, (__m512i)indexes);
#elif defined(VARIANT_avx2)
  return (Bits)_mm256_shuffle_epi8((__m256i)table, (__m256i)indexes);
#elif defined(VARIANT_neon)
  return (Bits)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indexes);
#else
  Bytes bytes = (Bytes)indexes;
  UNROLL for (int i = 0; i < kLanes * 4; ++i) bytes[i] = ((Bytes)table)[bytes[i] & 15];
  return (Bits)bytes;
#endif
}

// Within each 16 bytes, makes 16-bit lanes of the first eight low and high bytes, or of the second.
INLINE Bits interleave(Bits low, Bits high, int second) {
#if defined(__AVX512BW__)
  const auto a = (__m512i)low, b = (__m512i)high;
  return (Bits)(second ? _mm512_unpackhi_epi8(a, b) : _mm512_unpacklo_epi8(a, b));
#elif defined(VARIANT_avx2)
  const auto a = (__m256i)low, b = (__m256i)high;
  return (Bits)(second ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b));
#elif defined(VARIANT_neon)
  const auto a = (uint8x16_t)low, b = (uint8x16_t)high;
  return (Bits)(second ? vzip2q_u8(a, b) : vzip1q_u8(a, b));
#elif defined(__SSE2__)
  const auto a = (__m128i)low, b = (__m128i)high;
  return (Bits)(second ? _mm_unpackhi_epi8(a, b) : _mm_unpacklo_epi8(a, b));
#else
  const auto a = (Bytes)low, b = (Bytes)high;
  auto from = [&](int i) {
    return Bytes{a[i],     b[i],     a[i + 1], b[i + 1], a[i + 2], b[i + 2], a[i + 3], b[i + 3],
                 a[i + 4], b[i + 4], a[i + 5], b[i + 5], a[i + 6], b[i + 6], a[i + 7], b[i + 7]};
  };
  return (Bits)(second ? from(8) : from(0));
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

// `x & Mask`, in a tile, which on AVX2 has no register to spare for the mask.
template <uint32_t Mask>
INLINE Bits masked(Bits x) {
#if defined(VARIANT_avx2)
  static constexpr Bits kMask = Bits{} + Mask;
  asm volatile("vpand %1, %0, %0" : "+x"(x) : "m"(kMask));
  return x;
#else
  return x & Mask;
#endif
}

// For a tile's sums, which GCC would move from one register to another, and spill.
INLINE Floats fma_in_place(Floats a, Floats b, Floats sum) {
#if defined(__AVX512BW__) || defined(VARIANT_avx2)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return fma(a, b, sum);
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

INLINE Bits weight_part(Bits pairs, int part) {
  return part ? masked<0xffff0000>(pairs) : pairs << 16;
}

INLINE Bits operand_part(const Operand* pair, int part) { return (Bits)splat(pair[part]); }

INLINE Floats multiply_add(Bits a, Bits b, Floats sum) {
  return fma_in_place((Floats)a, (Floats)b, sum);
}

#endif

// Adds the products of each lane's two int16 to its int32 sum. `Sums` may be any type of vector,
// as GCC copies registers around a cast.
template <class Sums>
INLINE Sums dot_add_shorts(Bits a, Bits b, Sums sums) {
#if defined(__AVX512VNNI__)
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#elif defined(__AVX512BW__) || defined(VARIANT_avx2)
  Ints products;
  asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
               : "+v"(sums), "=v"(products) : "v"(a), "v"(b));
  return sums;
#elif defined(VARIANT_neon)
  const auto x = (int16x8_t)a, y = (int16x8_t)b;
  const auto low = vmull_s16(vget_low_s16(x), vget_low_s16(y));
  return (Sums)((Bits)sums + (Bits)vpaddq_s32(low, vmull_high_s16(x, y)));
#elif defined(__SSE2__)
  return (Sums)((Bits)sums + (Bits)_mm_madd_epi16((__m128i)a, (__m128i)b));
#else
  const Ints low = ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16);
  return (Sums)((Bits)sums + (Bits)low + (Bits)(((Ints)a >> 16) * ((Ints)b >> 16)));
#endif
}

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
