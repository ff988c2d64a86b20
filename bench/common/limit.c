// Microbenchmarks of memory bandwidth and peak FLOP/s. They share no code with the kernels.
#include <stddef.h>
#include <stdint.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
#define SUMS 12

typedef float Floats __attribute__((vector_size(BYTES)));
typedef uint64_t Words __attribute__((vector_size(BYTES)));

// Reads `streams` equal parts of the buffer, interleaved, and prefetches `lead` bytes ahead in each.
uint64_t read_memory(const char* data, size_t size, size_t streams, size_t lead) {
  Words sum = {0};
  const size_t part = size / streams;
  for (size_t at = 0; at < part; at += 64) {
    for (const char* line = data + at; line < data + size; line += part) {
      __builtin_prefetch(line + lead, 0, 2);
      sum += *(const Words*)line;
    }
  }
  return sum[0];
}

// Runs the fastest multiply-add of at least bfloat16 precision, and returns the number of
// floating-point operations done.
double multiply(size_t rounds, float seed) {
  Floats sums[SUMS], x = seed - (Floats){0};
  for (int i = 0; i < SUMS; ++i) sums[i] = x * (float)i;
  double each = 2 * BYTES / sizeof(float);
#if defined(__AVX512BF16__)
  each *= 2;
#endif
  for (size_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 16
    for (int i = 0; i < SUMS; ++i) {
#if defined(__AVX512BF16__)
      sums[i] = _mm512_dpbf16_ps(sums[i], (__m512bh)x, (__m512bh)x);
#else
      sums[i] = sums[i] * x + x;
#endif
    }
  }
  for (int i = 1; i < SUMS; ++i) sums[0] += sums[i];
  volatile Floats kept = sums[0];
  (void)kept;
  return each * SUMS * rounds;
}
