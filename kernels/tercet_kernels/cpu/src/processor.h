// A backend's thread pool, and its kernels for one instruction set (a variant).
#pragma once

#include <string>
#include <vector>

#include "kernels.h"
#include "pool.h"

namespace tercet {

// The variants that were built and that this machine can run, fastest first.
std::vector<std::string> variants();

struct Processor {
  Processor(const std::string& variant, int threads);

  const Kernels& kernels;
  Pool pool;
};

struct alignas(64) CacheLine {
  char bytes[64];
};

inline const LinearKernels& linear_kernels(const Kernels& kernels, const Matrix& matrix) {
  return kernels.formats[int(matrix.format)];
}

// The size, in cache lines, of a PackedInput with this many rows.
inline size_t packed_input_lines(const Kernels& kernels, const Matrix& matrix, int rows) {
  const size_t slices = size_t(rows) * ceil_div(matrix.inputs, kSlice);
  return slices * linear_kernels(kernels, matrix).slice_bytes / sizeof(CacheLine) + 1;
}

// Checks what Python passes in, since a wrong size would cause an out-of-bounds write.
void require(bool condition, const char* message);

}  // namespace tercet
