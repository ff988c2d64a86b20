// The AVX-512 instructions that the kernels name, in plain C++. The compiler splits their other
// 64-byte vectors by itself. avx512.py includes this first, and rewrites inline assembly as calls.
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>

#define __AVX512BW__ 1
#ifndef VARIANT_avx512
#define __AVX512VNNI__ 1
#endif

namespace emulated {

template <class Lane, int Bytes = 64>
struct Lanes {
  static constexpr int kCount = Bytes / sizeof(Lane);
  Lane at[kCount];

  Lanes() = default;
  template <class Vector>
  Lanes(const Vector& vector) {
    static_assert(sizeof vector == Bytes);
    __builtin_memcpy(at, &vector, Bytes);
  }
};

// A vector whose lane `i` is `lane(i)`.
template <class Vector, class Lane, class Function>
Vector build(Function lane) {
  Lanes<Lane, sizeof(Vector)> lanes;
  for (int i = 0; i < lanes.kCount; ++i) lanes.at[i] = lane(i);
  Vector vector;
  __builtin_memcpy(&vector, lanes.at, sizeof vector);
  return vector;
}

#define INSTRUCTION static __attribute__((noinline, unused))

INSTRUCTION __m512 fmadd(Lanes<float> a, Lanes<float> b, Lanes<float> c) {
  return build<__m512, float>([&](int i) { return std::fma(a.at[i], b.at[i], c.at[i]); });
}

INSTRUCTION __m512i broadcast(Lanes<uint8_t, 16> x) {
  return build<__m512i, uint8_t>([&](int i) { return x.at[i % 16]; });
}

INSTRUCTION __m512i shuffle(Lanes<uint8_t> table, Lanes<int8_t> indexes) {
  return build<__m512i, uint8_t>(
      [&](int i) { return indexes.at[i] < 0 ? 0 : table.at[(i & 48) + (indexes.at[i] & 15)]; });
}

INSTRUCTION __m512i unpack(Lanes<uint8_t> a, Lanes<uint8_t> b, int first) {
  return build<__m512i, uint8_t>(
      [&](int i) { return (i % 2 ? b : a).at[(i & 48) + first + i % 16 / 2]; });
}

INSTRUCTION __m512i widen_bytes(Lanes<int8_t, 16> x) {
  return build<__m512i, int32_t>([&](int i) { return x.at[i]; });
}

INSTRUCTION __m512 widen_halves(Lanes<uint16_t, 32> x) {
  return build<__m512, float>([&](int i) { return _cvtsh_ss(x.at[i]); });
}

// The bfloat16 instructions take subnormal numbers for zero, and give zero in place of one.
inline float flushed(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.f, x) : x; }

inline float from_bfloat16(uint16_t x) { return flushed(Lanes<float, 4>(uint32_t(x) << 16).at[0]); }

INSTRUCTION __m256i to_bfloat16(Lanes<float> x) {
  return build<__m256i, uint16_t>([&](int i) {
    const uint32_t bits = Lanes<uint32_t, 4>(flushed(x.at[i])).at[0];
    return std::isnan(x.at[i]) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  });
}

INSTRUCTION __m512 dot_bfloat16(Lanes<float> sums, Lanes<uint16_t> a, Lanes<uint16_t> b) {
  return build<__m512, float>([&](int i) {
    float sum = flushed(sums.at[i]);
    for (int k : {2 * i + 1, 2 * i})
      sum = flushed(std::fma(from_bfloat16(a.at[k]), from_bfloat16(b.at[k]), sum));
    return sum;
  });
}

// Adds, to each lane of `sums`, the products of the narrower lanes of `a` and `b` that lie in it.
template <class Sum, class A, class B, class Sums>
INSTRUCTION void dot_add(Sums& sums, Lanes<A> a, Lanes<B> b) {
  constexpr int kEach = sizeof(Sum) / sizeof(A);
  const Lanes<Sum> before = sums;
  sums = build<Sums, Sum>([&](int i) {
    int64_t dot = 0;
    for (int k = kEach * i; k < kEach * (i + 1); ++k) dot += a.at[k] * b.at[k];
    if (sizeof(Sum) == 2) dot = std::clamp<int64_t>(dot, -32768, 32767);  // vpmaddubsw saturates
    return before.at[i] + dot;
  });
}

}  // namespace emulated

#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_maskz_broadcast_i32x4(all, x) emulated::broadcast(x)
#define _mm512_shuffle_epi8 emulated::shuffle
#define _mm512_unpacklo_epi8(a, b) emulated::unpack(a, b, 0)
#define _mm512_unpackhi_epi8(a, b) emulated::unpack(a, b, 8)
#define _mm512_maskz_cvtepi8_epi32(all, x) emulated::widen_bytes(x)
#define _mm512_maskz_cvtph_ps(all, x) emulated::widen_halves(x)
#define _mm512_cvtneps_pbh emulated::to_bfloat16
#define _mm512_dpbf16_ps emulated::dot_bfloat16

// Each takes the operands of the assembly that begins with it, which also adds to the sums.
#define vfmadd231ps(sums, a, b) sums = emulated::fmadd(a, b, sums)
#define vpdpbusd(sums, a, b) emulated::dot_add<uint32_t, uint8_t, int8_t>(sums, a, b)
#define vpdpwssd(sums, a, b) emulated::dot_add<uint32_t, int16_t, int16_t>(sums, a, b)
#define vpmaddwd(sums, spare, a, b) vpdpwssd(sums, a, b)
#define vpmaddubsw(sums, spare, a, b) emulated::dot_add<uint16_t, uint8_t, int8_t>(sums, a, b)
