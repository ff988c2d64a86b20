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

constexpr int kStrip = 16, kStrips = 4, kPanel = kStrips * kStrip;
constexpr int kSlice = 128;
constexpr int kGroup = 32;
constexpr int kBlockSize = 16;
constexpr int kMaxHeadDim = 256;
// Widths are padded to this, which is a whole number of vectors in every variant.
constexpr int kPadding = 16;
// The most rows in one tile of a product, and in one piece of work.
constexpr int kTileRows = 6;
constexpr int kLinearRows = 96;
constexpr int kAttentionRows = 48;

static constexpr int pieces(int count, int size) { return (count + size - 1) / size; }
static constexpr int padded(int width) { return pieces(width, kPadding) * kPadding; }

// For one group of inputs and a panel's outputs. `Quantized` in quantized.py gives the meaning.
struct GroupScales {
  uint16_t scales[kPanel];
  uint8_t zeros[kPanel];
};

// Each output's weights are a run of 32-bit words: pairs, or quantized codes. Outputs go in panels,
// padded with zeros, and a panel is four strips of one cache line's width. The strips lie far
// apart, because a core reads four streams much faster than one.
struct Matrix {
  const uint32_t* words;      // [kStrips, panels, words_each, kStrip]
  const GroupScales* groups;  // [panels, inputs / kGroup], or null with 16 bits
  const float* bias;          // [outputs], or null
  int inputs, outputs, bits;
};

static constexpr int words_each(int inputs, int bits) {
  return bits == 16 ? pieces(inputs, 2) : pieces(inputs, kGroup) * kGroup * bits / 32;
}

// An output's first word. The others follow, kStrip apart.
static inline const uint32_t* words_of(const Matrix& matrix, int output) {
  const size_t strip = output % kPanel / kStrip * pieces(matrix.outputs, kPanel) + output / kPanel;
  return matrix.words + strip * words_each(matrix.inputs, matrix.bits) * kStrip + output % kStrip;
}

static inline const GroupScales* groups_of(const Matrix& matrix, int panel) {
  return matrix.groups + size_t(panel) * pieces(matrix.inputs, kGroup);
}

static inline float from_half(uint16_t half) {
  const uint32_t bits = (half & 0x8000u) << 16 | (half & 0x7fffu) << 13;
  float value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return (half & 0x7c00) == 0x7c00 ? __builtin_nanf("") : value * 0x1p112f;
}

// The left side of a product, converted for the matrix's format. It is [inputs / kSlice, rows]
// slices, which is the order that the product reads them in.
struct Operands {
  void* slices;
  int rows;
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

// Softmax is updated after each stretch of keys. Stretches begin at fixed positions, so a row's
// result does not depend on how its prompt was cut into chunks.
constexpr int kStretchBlocks = 8, kStretch = kStretchBlocks * kBlockSize;

// A row of the batch, and where its token is in the cache.
struct Place {
  int row, position;
  const int* blocks;  // its sequence's table
};

// Some queries that share a key head. They are numbered place by place, and within a place by head.
struct AttentionPiece {
  const float* queries;
  float* out;
  const Place* places;
  int heads, kv_head;
  int first, count;
  float scale;
  int window;  // how many tokens a query sees, its own included
};

struct Tally {
  int count;
  float sum;
};

struct LinearKernels {
  int slice_bytes;  // of one row's operands
  void (*convert_row)(const float* x, int width, const Operands& out, int row);
  void (*linear)(const Matrix&, int panel, const Operands&, int first_row, int rows, float* out);
};

struct Kernels {
  LinearKernels bfloat16, int8, int4;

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
namespace avx512vnni { extern const Kernels kernels; }
namespace avx512bf16 { extern const Kernels kernels; }

}  // namespace tercet
