// Writing to the paged cache, and attention that reads its blocks in place.
#pragma once

#include "product.h"

namespace tercet {
namespace {

void rotate(const float* head, const float* rotation, int head_dim, float* out) {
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
    rotate(qkv + head * dim, rotation, dim, queries + head * dim);

  for (int head = 0; head < cache.kv_heads; ++head) {
    float key[kMaxHeadDim];
    rotate(qkv + (heads + head) * dim, rotation, dim, key);
    const float* value = qkv + (heads + cache.kv_heads + head) * dim;
    Pair* keys = keys_of(cache, block, head);
    Pair* values = keys + key_pairs(dim) + slot / 2 * padded(dim);
    for_vectors(dim, [&](int i, int n) {
      // A value that is not finite is stored as 0, and makes its key NaN instead. So it spoils the
      // rows that attend to it, and not the earlier rows or the block's next owner.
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

// Softmax is updated after each stretch of keys. Stretches begin at fixed positions, so a row's
// result does not depend on how its prompt was cut into chunks.
constexpr int kStretchBlocks = 8, kStretch = kStretchBlocks * kBlockSize;

// While a stretch's keys are read, its values are fetched; while those are read, the next keys.
struct Keys {
  const Pair* const* blocks;
  int to_values;

  INLINE const Pair* at(ptrdiff_t pair, unsigned column) const {
    return blocks[column / kBlockSize] + pair * kBlockSize + column % kBlockSize;
  }
  INLINE void prefetch(int pair, int column) const { prefetch_line(at(pair, column) + to_values); }
};

struct Values {
  const Pair* const* blocks;
  int to_values, width;

  static constexpr unsigned kPairs = kBlockSize / 2;
  INLINE const Pair* at(unsigned pair, int column) const {
    return blocks[pair / kPairs] + to_values + pair % kPairs * width + column;
  }
  INLINE void prefetch(unsigned pair, int column) const {
    prefetch_line(blocks[kStretchBlocks + pair / kPairs] + pair % kPairs * width + column);
  }
};

// One query's softmax so far.
struct Softmax {
  Floats total;
  float peak;

  // Turns a stretch's scores into weights, of which the first `visible` are not zero. Returns the
  // factor that brings earlier sums to the new peak.
  INLINE float update(float* scores, int count, int visible, float scale, Operand* weights) {
    Floats peaks = splat(peak);
    for (int i = 0; i < count; i += kLanes) {
      Floats score =
          select(lane_numbers() < visible - i, load(scores + i) * scale, splat(-kInfinity));
      store(scores + i, score);
      peaks = greater(peaks, score);
    }
    const float before = peak;
    peak = max_of(peaks);
    const Floats factor = exp(splat(before - peak));
    total *= factor;
    for (int i = 0; i < count; i += kLanes) {
      Floats weight = exp(load(scores + i) - peak);
      total += weight;
      store_operands(weights + i, weight);
    }
    return factor[0];
  }
};

void attention(const Cache& cache, const AttentionPiece& piece) {
  const int dim = cache.head_dim, width = padded(dim), group = piece.heads / cache.kv_heads;
  // How many keys a row sees, and where it is in the queries and the output.
  auto length = [&](int row) { return piece.start + (piece.first + row) / group + 1; };
  auto offset = [&](int row) {
    const int token = (piece.first + row) / group, member = (piece.first + row) % group;
    return (size_t(token) * piece.heads + piece.kv_head * group + member) * dim;
  };

  alignas(64) Operand queries[kAttentionRows * kMaxHeadDim], weights[kTileRows][kStretch];
  alignas(64) float sums[kAttentionRows * kMaxHeadDim], scores[kTileRows][kStretch];
  Softmax softmax[kAttentionRows];
  int lengths[kAttentionRows];
  for (int row = 0; row < piece.count; ++row) {
    to_operands(piece.queries + offset(row), dim, queries + row * width);
    softmax[row] = {Floats{}, -kInfinity};
    lengths[row] = length(row);
  }
  memset(sums, 0, piece.count * width * sizeof(float));

  const int longest = length(piece.count - 1), last_block = (longest - 1) / kBlockSize;
  for (int base = 0; base < longest; base += kStretch) {
    const Pair* blocks[2 * kStretchBlocks];
    for (int i = 0; i < 2 * kStretchBlocks; ++i)
      blocks[i] =
          keys_of(cache, piece.blocks[lesser(base / kBlockSize + i, last_block)], piece.kv_head);

    for (int row = 0; row < piece.count; row += kTileRows) {
      const int rows = lesser(kTileRows, piece.count - row);
      const int keys = lesser(kStretch, lengths[row + rows - 1] - base);
      if (keys <= 0) continue;
      multiply(rows, padded(keys),
               Product{queries + row * width, width, dim / 2, scores[0], kStretch, false},
               Keys{blocks, key_pairs(dim)});
      for (int r = 0; r < rows; ++r) {
        const float factor = softmax[row + r].update(
            scores[r], padded(keys), lengths[row + r] - base, piece.scale, weights[r]);
        float* sum = sums + (row + r) * width;
        for (int i = 0; i < width; i += kLanes) store(sum + i, load(sum + i) * factor);
      }
      multiply(rows, width,
               Product{weights[0], kStretch, pieces(keys, 2), sums + row * width, width, true},
               Values{blocks, key_pairs(dim), width});
    }
  }

  for (int row = 0; row < piece.count; ++row) {
    const float scale = 1 / sum_of(softmax[row].total);
    float* out = piece.out + offset(row);
    for_vectors(dim,
                [&](int i, int n) { store(out + i, load(sums + row * width + i) * scale, n); });
  }
}

}  // namespace
}  // namespace tercet
