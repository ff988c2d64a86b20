// The cores that a back end uses, and the instruction set that it uses on them.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"
#include "pool.h"

namespace tercet {

// Those that were built and that this machine can run, fastest first.
std::vector<std::string> variants();

struct Processor {
  Processor(const std::string& variant, int threads);

  const Kernels& kernels;
  Pool pool;
};

struct alignas(64) CacheLine {
  char bytes[64];
};

inline const LinearKernels& format_of(const Kernels& kernels, const Matrix& matrix) {
  return matrix.bits == 16 ? kernels.bfloat16 : matrix.bits == 8 ? kernels.int8 : kernels.int4;
}

// The room that this many rows take, once converted for the matrix.
inline size_t operand_lines(const Kernels& kernels, const Matrix& matrix, int rows) {
  const size_t slices = size_t(rows) * pieces(matrix.inputs, kSlice);
  return slices * format_of(kernels, matrix).slice_bytes / sizeof(CacheLine) + 1;
}

// Checks what Python passes in, since a wrong size here would be a wild write.
void require(bool condition, const char* message);

}  // namespace tercet
