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
constexpr int kOctet = 8;    // inputs that are compressed together
constexpr int kGroup = 32;   // inputs that share a quantization scale, in most formats
constexpr int kSuperblock = 256;  // inputs whose groups' scales share a scale of their own
constexpr int kBlockSize = 16;
// Latent attention's key. As a stride it is 36 cache lines, which spreads rows over all L1's sets.
constexpr int kMaxHeadDim = 576;
// Attention pads head_dim and key counts to a multiple of this: whole vectors in every variant.
constexpr int kPadding = 16;
// The most rows in a matmul's register tile, in a linear task, and in an attention task.
constexpr int kTileRows = 6;
constexpr int kLinearRows = 96;
constexpr int kAttentionRows = 48;

static constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }
static constexpr int padded(int width) { return ceil_div(width, kPadding) * kPadding; }

// A weight's format. The quantized ones are `Format` in quantized.py. `nvfp4` is `fp4` with twice
// the scales. `compressed` is bfloat16 in 12 bits: see compress.h.
enum class Format {
  bfloat16, fp8, int2, int3, int4, int5, int6, int8, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s, iq4,
  fp4, nvfp4, float32, compressed
};
constexpr int kFormats = 18;

static constexpr int bits_of(Format format) {
  constexpr int kBits[kFormats] = {16, 8, 2, 3, 4, 5, 6, 8, 2, 2, 3, 3, 4, 4, 4, 4, 32, 12};
  return kBits[int(format)];
}

// How many inputs share a scale.
static constexpr int group_of(Format format) {
  switch (format) {
    case Format::fp8:
      return kSlice;
    case Format::int2: case Format::int3: case Format::int6:
    case Format::iq2_xs: case Format::iq2_s: case Format::nvfp4:
      return kGroup / 2;
    default:
      return kGroup;
  }
}

// Whether it may have zero points or mins.
static constexpr bool may_have_offsets(Format format) {
  return format == Format::int2 || format == Format::int4 || format == Format::int5 ||
         format == Format::int8;
}

// Whether several weights share an index into a grid. See grids.h.
static constexpr bool has_grid(Format format) {
  return format == Format::iq2_xxs || format == Format::iq2_xs || format == Format::iq3_xxs;
}
constexpr int kMaxGridEntries = 512;

enum class ScaleType { float32, float16, bfloat16, int8, uint8, float8_e4m3fn, float8_e8m0fnu };

// One of the tensors of `Quantized` that have a value for each group, or for each superblock.
struct Scales {
  const void* data;  // [panels, groups or superblocks, kPanel], or null
  ScaleType type;
};

// As `Quantized.has_paired_scales`.
static constexpr bool has_paired_scales(Format format, ScaleType type) {
  return format == Format::iq2_s && type == ScaleType::uint8;
}

// A packed weight. Each output's weights are a series of 32-bit words: floats, bfloat16 pairs or
// codes. Outputs are grouped in zero-padded panels, each of four strips one cache line wide. The
// strips are stored far apart, because a core reads four memory streams much faster than one.
struct Matrix {
  const uint32_t* words;  // [kStrips, panels, word_count, kStrip]
  const float* bias;      // [outputs], or null
  int inputs, outputs;
  Format format;
  Scales scales, zeros, mins, super_scales, super_mins, high_bits;
  const uint32_t* codebooks;  // if it is compressed, is FP8, or has a grid
};

// A compressed panel's codebook is this many words. They are the 16 high bytes that its codes stand
// for, and then the index of each slice's first exception, and the end. All exceptions follow the
// last panel's codebook. Each is `offset << 8 | flips`: the bits to flip in a high byte, and its
// offset among the slice's, which are [kSlice / 4, kPanel, 4] in the order of the low bytes.
constexpr int kTableWords = 4;
static constexpr int codebook_words(int inputs) { return kTableWords + ceil_div(inputs, kSlice) + 1; }

static constexpr int word_count(int inputs, Format format) {  // for one output
  if (format == Format::float32) return inputs;
  if (format == Format::bfloat16) return ceil_div(inputs, 2);
  if (format == Format::compressed) return inputs / kOctet * 3;
  return ceil_div(inputs, kGroup) * bits_of(format);
}

// How many scales an output has. The inputs are padded to whole words of codes.
static constexpr int scale_count(int inputs, int group) {
  return ceil_div(ceil_div(inputs, kGroup) * kGroup, group);
}

// An output's first word. The others follow, kStrip apart.
static inline const uint32_t* words_of(const Matrix& matrix, int output) {
  const size_t strip =
      output % kPanel / kStrip * ceil_div(matrix.outputs, kPanel) + output / kPanel;
  return matrix.words + strip * word_count(matrix.inputs, matrix.format) * kStrip + output % kStrip;
}

// A matmul's activations, converted to suit the weight's format. Each row is cut into slices, which
// are stored as [inputs / kSlice, rows], the order in which the matmul reads them.
struct PackedInput {
  void* slices;
  int rows;
};

// Activations, a range of their columns, or a constant.
struct Rows {
  float* data;  // [capacity, stride], or null for an optional argument that is absent
  int capacity, width, stride;
  bool sampled;  // whether it holds only the rows that sample

  __attribute__((always_inline)) float* operator[](int row) const {
    return data + size_t(row) * stride;
  }
};

enum class CacheKind { kv, latent, index };

// One layer's part of every block, in bfloat16. Attention's are right-hand matrices, in pairs:
//   kv      for each KV head, keys [padded(head_dim) / 2, kBlockSize]
//           and then values [kBlockSize / 2, padded(head_dim)]
//   latent  only those keys
//   index   [keys_per_block, padded(head_dim) / 2]
// With `int8`, a kv cache has words of four bytes in place of pairs, each its value plus 128. The
// keys are rotated first. After a head's values come its keys' scales, and then its values'.
// A slot that its sequence has not written may hold any bits, as all caches share the blocks.
struct Cache {
  Pair* data;
  size_t block_stride;
  int blocks;
  int group;  // which of a sequence's block tables it uses
  CacheKind kind;
  int kv_heads, head_dim, value_dim;
  int group_size;  // of an index: the tokens that one key stands for
  bool int8;
};

static constexpr int key_block_pairs(int head_dim) { return kBlockSize * padded(head_dim) / 2; }

// A KV head's keys in a block, and all that it has there.
static constexpr int key_words(int head_dim, bool int8) { return key_block_pairs(head_dim) >> int8; }
static constexpr int head_words(int head_dim, bool int8) {
  return 2 * key_words(head_dim, int8) + (int8 ? 2 * kBlockSize : 0);
}

static inline Pair* keys_of(const Cache& cache, int block, int head) {
  return cache.data + block * cache.block_stride + head * head_words(cache.head_dim, cache.int8);
}

// One layer's recurrent state: a range of the floats in a sequence's state blocks. See caches.py.
struct State {
  float* pool;  // [pages, blocks, page_size]
  int pages, blocks, page_size;
  size_t first, size;
  int state_blocks;
};

struct StateSave {
  int rows;  // how many of the span's rows the state has seen
  const int* blocks;
};

// A span, for the operations that carry state from row to row.
struct StateSpan {
  int row, length;
  const int* blocks;  // of the state before the first row, or null for zeros
  const StateSave* saves;
  int save_count;
};

// The online softmax is updated once per KV tile. Those begin at fixed positions, so a row's result
// does not depend on how its prefill was chunked.
constexpr int kKvTileBlocks = 8, kKvTile = kKvTileBlocks * kBlockSize;

// Each partition of the keys has a softmax of its own, and they are merged in order. So a row's
// result is the same whether one thread takes all its partitions, or each takes one.
constexpr int kPartition = 2 * kKvTile;

// The floats in one query's result for a partition: its sums, then its softmax's shift and total.
static constexpr int partial_floats(int value_dim) { return padded(value_dim) + kPadding; }

// Each thread's working memory, for what is too large for a stack of 512 KB.
constexpr size_t kScratchBytes = (4 * kAttentionRows * 4 + kKvTile * 2) * kMaxHeadDim;

struct Token {
  int row, position;  // among the queries, and in its sequence
  int visible_end;    // in bidirectional attention
  const int* blocks;  // its sequence's block table
};

struct Attention {
  Rows queries, out;
  Cache cache;
  int heads;
  float scale;
  int window;          // the sliding window, in tokens, including the query's own
  const float* sinks;  // [heads], or null
  bool bidirectional;
  Rows groups;  // of sparse attention: each row's chosen groups, in rising order
  int group_size;
};

// A range of the queries that share one KV head. They are numbered by token, then by query head.
struct AttentionTask {
  const Token* tokens;
  int kv_head, first, count;
  // If the keys are split among tasks: [partitions, count, partial_floats]. Otherwise null.
  float* partials = nullptr;
  int first_partition = 0, partitions = 0;
  const AttentionTask* next = nullptr;  // the one that its thread will probably take after it
};

// Attention within each span, with no cache. Its keys and values are first packed into KV tiles.
struct SpanAttention {
  Rows queries, keys, values, out;
  int heads, kv_heads, head_dim;
  float scale;
  bool causal;
  int window;  // a row sees those that are fewer rows away than this
};

// Some of one span's rows, on one head: a KV tile to pack, or queries to attend with.
struct SpanTask {
  int span_row, span_length;
  int head, first, count;
  uint32_t* packed;  // of this span and KV head: `packed_words` for each of its rows, padded
};

struct SpanAttentionKernels {
  int (*packed_words)(int head_dim);
  void (*pack)(const SpanAttention&, const SpanTask&);
  void (*attend)(const SpanAttention&, const SpanTask&, void* scratch);
};

struct Convolution {
  Rows x, weights, out;
  const float* bias;  // [width], or null
  State state;        // [history, width]
  int dilation, history;
};

constexpr int kConvolutionColumns = 512;  // in a task
constexpr int kMaxTaps = 32;

struct DeltaRule {
  // `prepared` has the normalized queries and keys, then each head's beta, then each one's decay.
  Rows prepared, values, out;
  State state;
  int key_heads, heads, key_dim, value_dim;
  // Mamba-2's D, for each head. With it, a value is written whole, not less what its key recalls.
  const float* skips;
};

// Those of `Function` and `Activation` in interface.py.
enum class Function { silu, gelu, sigmoid, tanh, signed_sqrt, clamped_swiglu, gelu_erf, relu2 };

struct Activation {
  Function function;
  float alpha, limit;  // for clamped_swiglu
  // Where `up` starts in a row. Without a gate, it is the gate too.
  int up_offset(int width) const { return function == Function::relu2 ? 0 : width; }
};

struct Tally {
  int count;
  float sum;
};

struct LinearKernels {
  int slice_bytes;  // the size of one row's slice in a PackedInput
  // The significant bits that an input is rounded to. For integers, those of a group's largest.
  int input_bits;
  void (*convert_row)(const float* x, int width, const PackedInput& out, int row);
  // For the outputs from `first_output`. `columns` is kPanel or kStrip, and divides it.
  void (*linear)(const Matrix&, int first_output, int columns, const PackedInput&, int first_row,
                 int rows, float* out, int out_stride);
  // One output's weights, so that tied embeddings and the LM head can share one copy.
  void (*read_row)(const Matrix&, int output, float* out);
};

struct Kernels {
  LinearKernels formats[kFormats];
  SpanAttentionKernels span_attention_bfloat16, span_attention_float32;

  void (*add)(const float* x, const float* y, int width, float* out);
  void (*multiply)(const float* x, const float* y, int width, float* out);
  void (*scale)(const float* x, float factor, int width, float* out);
  void (*add_scaled)(const float* x, float factor, int width, float* total);
  float (*sum)(const float* x, int width);
  float (*sum_of_squares)(const float* x, int width);
  void (*rms_norm)(const float* x, const float* weight, float eps, int width, float* out);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, float eps, int width,
                     float* out);
  void (*activate)(const float* x, Function, int width, float* out);
  void (*gated)(const float* gate, const float* up, const Activation&, int width, float* out);
  void (*rope)(const float* x, const float* rotation, int heads, int head_dim, float* out);

  void (*rope_and_store)(const float* qkv, const float* rotation, int heads, const Cache&,
                         int block, int slot, float* queries);
  void (*store_key)(const float* key, const Cache&, int block, int slot);
  void (*attention)(const Attention&, const AttentionTask&, void* scratch);
  // For a task whose keys are split: a range of its partitions, and then the merging of them all.
  void (*attend_partitions)(const Attention&, const AttentionTask&, int first, int end,
                            void* scratch);
  void (*merge_partitions)(const Attention&, const AttentionTask&);
  // An indexer's scores, [count, stride], for the complete groups of one span's `count` tokens.
  void (*score_groups)(const Rows& queries, const Cache&, const Token* tokens, int count,
                       float* scores, int stride, void* scratch);
  void (*causal_conv)(const Convolution&, const StateSpan&, int first_column, void* scratch);
  void (*delta_rule)(const DeltaRule&, const StateSpan&, int head, void* scratch);

  bool (*all_finite)(const float* x, int count);
  float (*maximum)(const float* x, int count);
  // Writes exp((x - shift) * scale), and returns its sum.
  float (*exponentiate)(const float* x, int count, float shift, float scale, float* out);
  Tally (*tally_at_least)(const float* x, int count, float threshold);
};

}  // namespace tercet
