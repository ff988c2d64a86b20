// The memory layouts, and the table of kernels that each instruction set fills in.
//
// The kernels are batch-invariant: every output has one fixed order of summation, whatever the
// batch, the tile or the thread.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tercet {

// Two bfloat16 that are adjacent along a matmul's K dimension, the first in the low half.
using Pair = uint32_t;

constexpr int kStrip = 16, kStrips = 4, kPanel = kStrips * kStrip;  // in outputs; see Matrix
constexpr int kSlice = 128;  // inputs that a matmul handles at a time: its block size along K
constexpr int kGroup = 32;   // inputs that share a quantization scale
constexpr int kBlockSize = 16;
constexpr int kMaxHeadDim = 256;
// Attention pads head_dim and key counts to a multiple of this: whole vectors in every variant.
constexpr int kPadding = 16;
// The most rows in a matmul's register tile, in a linear task, and in an attention task.
constexpr int kTileRows = 6;
constexpr int kLinearRows = 96;
constexpr int kAttentionRows = 48;

static constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }
static constexpr int padded(int width) { return ceil_div(width, kPadding) * kPadding; }

// The float16 scales and zero points of one group of one panel. See `Quantized` in quantized.py.
struct GroupScales {
  uint16_t scales[kPanel];
  uint8_t zeros[kPanel];
};

// A packed weight. Each output's weights are a series of 32-bit words: bfloat16 pairs or quantized
// codes. Outputs are grouped in zero-padded panels, each of four strips one cache line wide. The
// strips are stored far apart, because a core reads four memory streams much faster than one.
struct Matrix {
  const uint32_t* words;      // [kStrips, panels, word_count, kStrip]
  const GroupScales* groups;  // [panels, inputs / kGroup], or null for bfloat16
  const float* bias;          // [outputs], or null
  int inputs, outputs, bits;
};

static constexpr int word_count(int inputs, int bits) {  // for one output
  return bits == 16 ? ceil_div(inputs, 2) : ceil_div(inputs, kGroup) * kGroup * bits / 32;
}

// An output's first word. The others follow, kStrip apart.
static inline const uint32_t* words_of(const Matrix& matrix, int output) {
  const size_t strip =
      output % kPanel / kStrip * ceil_div(matrix.outputs, kPanel) + output / kPanel;
  return matrix.words + strip * word_count(matrix.inputs, matrix.bits) * kStrip + output % kStrip;
}

static inline const GroupScales* groups_of(const Matrix& matrix, int panel) {
  return matrix.groups + size_t(panel) * ceil_div(matrix.inputs, kGroup);
}

static inline float from_half(uint16_t half) {
  const uint32_t bits = (half & 0x8000u) << 16 | (half & 0x7fffu) << 13;
  float value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return (half & 0x7c00) == 0x7c00 ? __builtin_nanf("") : value * 0x1p112f;
}

// A matmul's activations, converted to suit the weight's format. Each row is cut into slices, which
// are stored as [inputs / kSlice, rows], the order in which the matmul reads them.
struct PackedInput {
  void* slices;
  int rows;
};

// One layer's paged KV cache. Each block and KV head holds two right-hand matrices, in pairs:
//   keys   [padded(head_dim) / 2, kBlockSize]
//   values [kBlockSize / 2, padded(head_dim)]
// Values are always finite, so a masked slot, whose attention weight is 0, adds exactly 0.
struct Cache {
  Pair* data;
  int blocks, kv_heads, head_dim;
};

static constexpr int key_block_pairs(int head_dim) { return kBlockSize * padded(head_dim) / 2; }

static inline Pair* keys_of(const Cache& cache, int block, int head) {
  return cache.data + (size_t(block) * cache.kv_heads + head) * 2 * key_block_pairs(cache.head_dim);
}

// The online softmax is updated once per KV tile. Those begin at fixed positions, so a row's result
// does not depend on how its prefill was chunked.
constexpr int kKvTileBlocks = 8, kKvTile = kKvTileBlocks * kBlockSize;

struct Token {
  int row, position;  // in the batch, and in its sequence
  const int* blocks;  // its sequence's block table
};

// A range of the queries that share one KV head. They are numbered by token, then by query head.
struct AttentionTask {
  const float* queries;
  float* out;
  const Token* tokens;
  int heads, kv_head;
  int first, count;
  float scale;
  int window;  // the sliding window, in tokens, including the query's own
};

struct Tally {
  int count;
  float sum;
};

struct LinearKernels {
  int slice_bytes;  // the size of one row's slice in a PackedInput
  void (*convert_row)(const float* x, int width, const PackedInput& out, int row);
  void (*linear)(const Matrix&, int panel, const PackedInput&, int first_row, int rows, float* out);
};

struct Kernels {
  LinearKernels bfloat16, int8, int4;

  void (*add)(const float* x, const float* y, int width, float* out);
  void (*rms_norm)(const float* x, const float* weight, float eps, int width, float* out);
  void (*gated_silu)(const float* gate, const float* up, int width, float* out);
  void (*rope_and_store)(const float* qkv, const float* rotation, int heads, const Cache&,
                         int block, int slot, float* queries);
  void (*attention)(const Cache&, const AttentionTask&);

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
