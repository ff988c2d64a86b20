// A backend's thread pool, and its kernels for one instruction set (a variant).
#pragma once

#include <string>
#include <vector>

#include "kernels.h"
#include "pool.h"

namespace tercet {

// This machine may not be able to run them all. variants.py says which it can.
std::vector<std::string> built_variants();
Kernels kernels_of(const std::string& variant);

struct alignas(64) CacheLine {
  char bytes[64];
};

// It runs one program at a time, so they all share its working memory.
struct Processor {
  Processor(const std::string& variant, int threads);

  const Kernels kernels;
  Pool pool;
  std::vector<CacheLine> scratch;  // kScratchBytes for each thread
  std::vector<CacheLine> packed;   // what the running operation's tasks have in common
};

// Makes room for at least this many bytes. What it held may be lost.
inline void* with_room(std::vector<CacheLine>& lines, size_t bytes) {
  if (lines.size() * sizeof(CacheLine) < bytes) lines.resize(bytes / sizeof(CacheLine) + 1);
  return lines.data();
}

// How many outputs a linear task takes. Panels are faster, unless the threads get too few.
inline int task_columns(int panel_tasks, int threads) {
  const int busy_panels = ceil_div(panel_tasks, threads) * kStrips;
  return 5 * ceil_div(panel_tasks * kStrips, threads) < 4 * busy_panels ? kStrip : kPanel;
}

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
