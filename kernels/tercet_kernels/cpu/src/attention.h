// RoPE, writes to the paged KV cache, and paged attention with online softmax.
#pragma once

#include "product.h"

namespace tercet {
namespace {

void apply_rope(const float* head, const float* rotation, int head_dim, float* out) {
  const int half = head_dim / 2;
  for_vectors(half, [&](int i, int n) {
    Floats cos = load(rotation + i, n), sin = load(rotation + half + i, n);
    Floats low = load(head + i, n), high = load(head + half + i, n);
    store(out + i, low * cos - high * sin, n);
    store(out + half + i, high * cos + low * sin, n);
  });
}

// Other threads may be writing the other half of the pair.
INLINE void store_half(Pair* pair, int half, uint32_t bits) {
  const uint16_t value = bits;
  memcpy(reinterpret_cast<char*>(pair) + 2 * half, &value, sizeof value);
}

void rope_and_store(const float* qkv, const float* rotation, int heads, const Cache& cache,
                    int block, int slot, float* queries) {
  const int dim = cache.head_dim;
  for (int head = 0; head < heads; ++head)
    apply_rope(qkv + head * dim, rotation, dim, queries + head * dim);

  for (int head = 0; head < cache.kv_heads; ++head) {
    float key[kMaxHeadDim];
    apply_rope(qkv + (heads + head) * dim, rotation, dim, key);
    const float* value = qkv + (heads + cache.kv_heads + head) * dim;
    Pair* keys = keys_of(cache, block, head);
    Pair* values = keys + key_block_pairs(dim) + slot / 2 * padded(dim);
    for_vectors(dim, [&](int i, int n) {
      // A non-finite value is stored as 0, and its key as NaN. The NaN then reaches only the rows
      // that attend to this token, not earlier rows or the block's next owner, which mask it.
      Bits value_bits = to_bfloat16(load(value + i, n));
      Ints finite = (value_bits & 0x7f80) != 0x7f80;
      Bits key_bits = finite ? to_bfloat16(load(key + i, n)) : Bits{} + 0x7fc0;
      value_bits &= (Bits)finite;
      for (int lane = 0; lane < n; ++lane) {
        const int d = i + lane;
        store_half(keys + d / 2 * kBlockSize + slot, d % 2, key_bits[lane]);
        store_half(values + d, slot % 2, value_bits[lane]);
      }
    });
  }
}

// Right-hand sides for `matmul`. Keys prefetch their KV tile's values, and values the next keys.
struct Keys {
  const Pair* const* blocks;
  ptrdiff_t to_values;

  static constexpr int kRunPairs = kMaxHeadDim / 2, stride = kBlockSize;
  INLINE const Pair* at(int, unsigned column) const {
    return blocks[column / kBlockSize] + column % kBlockSize;
  }
  INLINE void prefetch(const Pair* start, ptrdiff_t pair) const {
    prefetch_line(start + pair * stride + to_values);
  }
};

struct Values {
  const Pair* const* blocks;
  ptrdiff_t to_values, stride, to_next_keys = 0;

  static constexpr int kRunPairs = kBlockSize / 2;
  INLINE const Pair* at(int block, int column) {
    to_next_keys = blocks[kKvTileBlocks + block] - blocks[block] - to_values;
    return blocks[block] + to_values + column;
  }
  INLINE void prefetch(const Pair* start, ptrdiff_t pair) const {
    prefetch_line(start + pair * stride + to_next_keys);
  }
};

// 2^x with a relative error of 1e-4, far below that of bfloat16 keys. Exactly 0 below -127.
INLINE Floats fast_exp2(Floats x) {
  const Floats bounded = greater(splat(-127), x), shifted = bounded + (kRounder + 127);
  const Floats r = bounded - (shifted - (kRounder + 127));
  Floats series = fma(splat(0.05517166f), r, splat(0.24261113f));
  series = fma(fma(series, r, splat(0.69326099f)), r, splat(0.99992807f));
  return series * (Floats)((Bits)shifted << 23);
}

// One query's running softmax, in base 2: a weight is 2^(score - shift), and `total` is their sum.
struct OnlineSoftmax {
  Floats total;
  float shift;

  // Turns a KV tile's scores into attention weights, masking the keys outside [begin, end).
  INLINE void update(float* scores, int count, int begin, int end, Operand* weights, float* sums,
                     int width) {
    for (int i = 0; i < lesser(begin, count); i += kLanes)
      store(scores + i, select(lane_numbers() < begin - i, splat(-kInfinity), load(scores + i)));
    for (int i = end < 0 ? 0 : end / kLanes * kLanes; i < count; i += kLanes)
      store(scores + i, select(lane_numbers() < end - i, load(scores + i), splat(-kInfinity)));
    Floats maxima = load(scores);
    for (int i = kLanes; i < count; i += kLanes) maxima = greater(maxima, load(scores + i));
    // Any shift that avoids overflow gives the same softmax, so rescale only for a much larger max.
    if (const float tile_max = max_of(maxima); tile_max > shift + 16) {
      const Floats factor = exp(splat((shift - tile_max) * 0.69314718f));
      total *= factor;
      for (int i = 0; i < width; i += kLanes) store(sums + i, load(sums + i) * factor);
      shift = tile_max;
    }
    const Floats shifts = splat(shift);
    Floats sum = total;
    for (int i = 0; i < count; i += kLanes) {
      const Floats weight = fast_exp2(load(scores + i) - shifts);
      sum += weight;
      store_operands(weights + i, weight);
    }
    total = sum;
  }
};

// Whether two tokens read the same cache blocks in the KV tile that starts at position `base`.
INLINE bool share_kv_tile(const Token& a, const Token& b, int base) {
  if (a.blocks == b.blocks) return true;
  const int first = base / kBlockSize;
  return lesser(a.position, b.position) >= base + kKvTile - 1 &&
         memcmp(a.blocks + first, b.blocks + first, kKvTileBlocks * sizeof(int)) == 0;
}

void attention(const Cache& cache, const AttentionTask& task) {
  const int dim = cache.head_dim, width = padded(dim), gqa_group = task.heads / cache.kv_heads;
  alignas(64) Operand queries[kAttentionRows][kMaxHeadDim], weights[kTileRows][kKvTile];
  alignas(64) float sums[kAttentionRows * kMaxHeadDim], scores[kTileRows][kKvTile];
  OnlineSoftmax softmax[kAttentionRows];
  Token tokens[kAttentionRows];
  size_t offsets[kAttentionRows];  // of each query, in task.queries and task.out
  int max_length = 0;
  for (int row = 0; row < task.count; ++row) {
    tokens[row] = task.tokens[(task.first + row) / gqa_group];
    const int head = task.kv_head * gqa_group + (task.first + row) % gqa_group;
    offsets[row] = (size_t(tokens[row].row) * task.heads + head) * dim;
    for_vectors(dim, [&](int i, int n) {
      const Floats query = load(task.queries + offsets[row] + i, n);
      store_operands(queries[row] + i, query * (task.scale * 1.44269504f));
    });
    softmax[row] = {Floats{}, -1e30f};  // finite, as a whole KV tile may be masked
    if (tokens[row].position >= max_length) max_length = tokens[row].position + 1;
  }
  memset(sums, 0, task.count * width * sizeof(float));

  for (int base = 0; base < max_length; base += kKvTile) {
    // Queries that read the same blocks share a matmul, even across sequences with a common prefix.
    for (int row = 0, rows; row < task.count; row += rows) {
      const int limit = lesser(kTileRows, task.count - row);
      for (rows = 1; rows < limit && share_kv_tile(tokens[row], tokens[row + rows], base);) ++rows;
      const Token& last = tokens[row + rows - 1];
      const int keys = lesser(kKvTile, last.position + 1 - base);
      auto begin = [&](int r) { return tokens[r].position + 1 - task.window - base; };
      int min_begin = kKvTile;
      for (int r = row; r < row + rows; ++r) min_begin = lesser(min_begin, begin(r));
      if (keys <= 0 || min_begin == kKvTile) continue;
      const Pair* blocks[2 * kKvTileBlocks];
      for (int i = 0; i < 2 * kKvTileBlocks; ++i) {
        const int index = lesser(base / kBlockSize + i, last.position / kBlockSize);
        blocks[i] = keys_of(cache, last.blocks[index], task.kv_head);
      }
      matmul(rows, padded(keys),
             Matmul<kMaxHeadDim>{queries[row], dim / 2, scores[0], kKvTile, false},
             Keys{blocks, key_block_pairs(dim)});
      for (int r = row; r < row + rows; ++r)
        softmax[r].update(scores[r - row], padded(keys), begin(r), tokens[r].position + 1 - base,
                          weights[r - row], sums + r * width, width);
      matmul(rows, width,
             Matmul<kKvTile>{weights[0], ceil_div(keys, 2), sums + row * width, width, true},
             Values{blocks, key_block_pairs(dim), width});
    }
  }

  for (int row = 0; row < task.count; ++row) {
    const float scale = 1 / sum_of(softmax[row].total);
    float* out = task.out + offsets[row];
    for_vectors(dim,
                [&](int i, int n) { store(out + i, load(sums + row * width + i) * scale, n); });
  }
}

}  // namespace
}  // namespace tercet
