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

// While a stretch's keys are read, its values are fetched; while those are read, the next keys.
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
    to_next_keys = blocks[kStretchBlocks + block] - blocks[block] - to_values;
    return blocks[block] + to_values + column;
  }
  INLINE void prefetch(const Pair* start, ptrdiff_t pair) const {
    prefetch_line(start + pair * stride + to_next_keys);
  }
};

// 2^x to one part in 10,000, which is far finer than the keys. It is exactly 0 below -127.
INLINE Floats rough_exp2(Floats x) {
  const Floats bounded = greater(splat(-127), x), shifted = bounded + (kRounder + 127);
  const Floats r = bounded - (shifted - (kRounder + 127));
  Floats series = fma(splat(0.05517166f), r, splat(0.24261113f));
  series = fma(fma(series, r, splat(0.69326099f)), r, splat(0.99992807f));
  return series * (Floats)((Bits)shifted << 23);
}

// One query's softmax so far. Scores are in powers of 2.
struct Softmax {
  Floats total;
  float shift;

  // Turns a stretch's scores into weights, which are zero but from `hidden` up to `visible`.
  INLINE void update(float* scores, int count, int hidden, int visible, Operand* weights,
                     float* sums, int width) {
    for (int i = 0; i < lesser(hidden, count); i += kLanes)
      store(scores + i, select(lane_numbers() < hidden - i, splat(-kInfinity), load(scores + i)));
    for (int i = visible < 0 ? 0 : visible / kLanes * kLanes; i < count; i += kLanes)
      store(scores + i, select(lane_numbers() < visible - i, load(scores + i), splat(-kInfinity)));
    Floats peaks = load(scores);
    for (int i = kLanes; i < count; i += kLanes) peaks = greater(peaks, load(scores + i));
    // Any shift that keeps the weights in range gives the same softmax, so it seldom has to move.
    if (const float peak = max_of(peaks); peak > shift + 16) {
      const Floats factor = exp(splat((shift - peak) * 0.69314718f));
      total *= factor;
      for (int i = 0; i < width; i += kLanes) store(sums + i, load(sums + i) * factor);
      shift = peak;
    }
    const Floats shifts = splat(shift);
    Floats sum = total;
    for (int i = 0; i < count; i += kLanes) {
      const Floats weight = rough_exp2(load(scores + i) - shifts);
      sum += weight;
      store_operands(weights + i, weight);
    }
    total = sum;
  }
};

// Whether the first query's blocks of a stretch serve the second too.
INLINE bool share_stretch(const Place& a, const Place& b, int base) {
  if (a.blocks == b.blocks) return true;
  const int first = base / kBlockSize;
  return lesser(a.position, b.position) >= base + kStretch - 1 &&
         memcmp(a.blocks + first, b.blocks + first, kStretchBlocks * sizeof(int)) == 0;
}

void attention(const Cache& cache, const AttentionPiece& piece) {
  const int dim = cache.head_dim, width = padded(dim), group = piece.heads / cache.kv_heads;
  alignas(64) Operand queries[kAttentionRows][kMaxHeadDim], weights[kTileRows][kStretch];
  alignas(64) float sums[kAttentionRows * kMaxHeadDim], scores[kTileRows][kStretch];
  Softmax softmax[kAttentionRows];
  Place places[kAttentionRows];
  size_t offsets[kAttentionRows];  // in the queries and the output
  int longest = 0;
  for (int row = 0; row < piece.count; ++row) {
    places[row] = piece.places[(piece.first + row) / group];
    const int head = piece.kv_head * group + (piece.first + row) % group;
    offsets[row] = (size_t(places[row].row) * piece.heads + head) * dim;
    for_vectors(dim, [&](int i, int n) {
      const Floats query = load(piece.queries + offsets[row] + i, n);
      store_operands(queries[row] + i, query * (piece.scale * 1.44269504f));
    });
    softmax[row] = {Floats{}, -1e30f};  // finite, as a query may see nothing of its first stretch
    if (places[row].position >= longest) longest = places[row].position + 1;
  }
  memset(sums, 0, piece.count * width * sizeof(float));

  for (int base = 0; base < longest; base += kStretch) {
    // A tile takes queries that read the same blocks, be they of one sequence or of several.
    for (int row = 0, rows; row < piece.count; row += rows) {
      const int most = lesser(kTileRows, piece.count - row);
      for (rows = 1; rows < most && share_stretch(places[row], places[row + rows], base);) ++rows;
      const Place& last = places[row + rows - 1];
      const int keys = lesser(kStretch, last.position + 1 - base);
      auto hidden = [&](int r) { return places[r].position + 1 - piece.window - base; };
      int least_hidden = kStretch;
      for (int r = row; r < row + rows; ++r) least_hidden = lesser(least_hidden, hidden(r));
      if (keys <= 0 || least_hidden == kStretch) continue;
      const Pair* blocks[2 * kStretchBlocks];
      for (int i = 0; i < 2 * kStretchBlocks; ++i) {
        const int index = lesser(base / kBlockSize + i, last.position / kBlockSize);
        blocks[i] = keys_of(cache, last.blocks[index], piece.kv_head);
      }
      multiply(rows, padded(keys),
               Product<kMaxHeadDim>{queries[row], dim / 2, scores[0], kStretch, false},
               Keys{blocks, key_pairs(dim)});
      for (int r = row; r < row + rows; ++r)
        softmax[r].update(scores[r - row], padded(keys), hidden(r), places[r].position + 1 - base,
                          weights[r - row], sums + r * width, width);
      multiply(rows, width,
               Product<kStretch>{weights[0], pieces(keys, 2), sums + row * width, width, true},
               Values{blocks, key_pairs(dim), width});
    }
  }

  for (int row = 0; row < piece.count; ++row) {
    const float scale = 1 / sum_of(softmax[row].total);
    float* out = piece.out + offsets[row];
    for_vectors(dim,
                [&](int i, int n) { store(out + i, load(sums + row * width + i) * scale, n); });
  }
}

}  // namespace
}  // namespace tercet
