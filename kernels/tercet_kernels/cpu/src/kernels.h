// The memory layouts, and the table of functions that each instruction set fills in.
//
// A row's result never depends on the rows beside it: every output has one fixed order of
// summation, whatever the batch, the tile or the thread.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tercet {

// Two bfloat16 that are neighbours along a product's reduction, the earlier in the low half.
using Pair = uint32_t;

constexpr int kPanel = 64;
constexpr int kBlockSize = 16;
constexpr int kMaxHeadDim = 256;
// Widths are padded to this, which is a whole number of vectors in every variant.
constexpr int kPadding = 16;
// The most rows in one piece of work.
constexpr int kLinearRows = 96;
constexpr int kAttentionRows = 48;

static constexpr int pieces(int count, int size) { return (count + size - 1) / size; }
static constexpr int padded(int width) { return pieces(width, kPadding) * kPadding; }

// A product reads its weights once, front to back.
struct Matrix {
  const Pair* panels;  // [outputs / kPanel, inputs / 2, kPanel], padded with zeros
  const float* bias;   // [outputs], or null
  int inputs, outputs;
};

// For each block and head, keys and then values, each laid out as the right side of a product:
//   keys   [padded(head_dim) / 2, kBlockSize]
//   values [kBlockSize / 2, padded(head_dim)]
// Values are always finite, so a slot that attention gives no weight adds exactly nothing.
struct Cache {
  Pair* data;
  int blocks, kv_heads, head_dim;
};

static constexpr int key_pairs(int head_dim) { return kBlockSize * padded(head_dim) / 2; }

static inline Pair* keys_of(const Cache& cache, int block, int head) {
  return cache.data + (size_t(block) * cache.kv_heads + head) * 2 * key_pairs(cache.head_dim);
}

// Some of one span's queries that share a key head. They are numbered token by token, and within
// a token by head.
struct AttentionPiece {
  const float* queries;  // the span's first row
  float* out;
  const int* blocks;
  int start;  // the position of the span's first row
  int heads, kv_head;
  int first, count;
  float scale;
};

struct Tally {
  int count;
  float sum;
};

struct Kernels {
  // Converts a row for the left side of a product: padded(width) operands of this size.
  int operand_bytes;
  void (*to_operands)(const float* x, int width, void* operands);
  void (*linear)(const Matrix&, int panel, const void* operands, int rows, float* out);

  void (*add)(const float* x, const float* y, int width, float* out);
  void (*rms_norm)(const float* x, const float* weight, float eps, int width, float* out);
  void (*gated_silu)(const float* gate, const float* up, int width, float* out);
  void (*rope_and_store)(const float* qkv, const float* rotation, int heads, const Cache&,
                         int block, int slot, float* queries);
  void (*attention)(const Cache&, const AttentionPiece&);

  bool (*all_finite)(const float* x, int count);
  float (*maximum)(const float* x, int count);
  // Writes exp((x - shift) * scale), and returns its sum.
  float (*exponentiate)(const float* x, int count, float shift, float scale, float* out);
  Tally (*tally_at_least)(const float* x, int count, float threshold);
};

namespace portable { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx512bf16 { extern const Kernels kernels; }

}  // namespace tercet
