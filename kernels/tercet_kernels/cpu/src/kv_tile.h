// How attention reads a KV tile, whose blocks lie anywhere in the cache.
#pragma once

#include "simd.h"

namespace tercet {
namespace {

// Prefetches the next KV tile, a cache line for each that a matmul reads of this one. It takes
// turns among the blocks, because a core reads several memory streams much faster than one.
struct NextTile {
  const Pair* const* blocks;  // kKvTileBlocks of them
  size_t line;

  // `count` divides kKvTileBlocks.
  INLINE void prefetch(int, int count, ptrdiff_t) {
    const Pair* const* first = blocks + (line & (kKvTileBlocks - count));
    UNROLL for (int i = 0; i < count; ++i) prefetch_line(first[i] + line / kKvTileBlocks * kStrip);
    line += count;
  }
};

// Right-hand sides for `matmul`.
struct Keys : NextTile {
  const Pair* const* keys;  // of each block

  static constexpr int kRunWords = kMaxHeadDim / 2, stride = kBlockSize;
  INLINE const Pair* at(int, unsigned column) const {
    return keys[column / kBlockSize] + column % kBlockSize;
  }
};

template <class Math>
struct Values : NextTile {
  const Pair* const* values;  // of each block
  ptrdiff_t stride;

  static constexpr int kRunWords = kBlockSize / Math::kPerWord;
  INLINE const Pair* at(int block, int column) const { return values[block] + column; }
};

// Whether two tokens read the same cache blocks in the KV tile that starts at position `base`.
INLINE bool share_kv_tile(const Token& a, const Token& b, int base) {
  if (a.blocks == b.blocks) return true;
  const int first = base / kBlockSize;
  return lesser(a.position, b.position) >= base + kKvTile - 1 &&
         memcmp(a.blocks + first, b.blocks + first, kKvTileBlocks * sizeof(int)) == 0;
}

// Turns a latent block's keys into the layout of values. What is not finite becomes 0, so that
// masked and unwritten slots add exactly 0.
void transpose_latent(const Pair* keys, int width, Pair* values) {
  typedef int16_t Eight __attribute__((vector_size(16)));
  auto load_finite = [](const Pair* pairs) {
    Eight v;
    memcpy(&v, pairs, sizeof v);
    return v & ((v & 0x7f80) != 0x7f80);
  };
  for (int column = 0; column < width; column += 4, keys += 2 * kBlockSize) {
    UNROLL for (int slot = 0; slot < kBlockSize; slot += 4) {
      // Each has four tokens' values for two columns.
      const Eight a = load_finite(keys + slot), b = load_finite(keys + kBlockSize + slot);
      const Eight first = {a[0], a[2], a[1], a[3], b[0], b[2], b[1], b[3]};
      const Eight second = {a[4], a[6], a[5], a[7], b[4], b[6], b[5], b[7]};
      memcpy(values + slot / 2 * width + column, &first, sizeof first);
      memcpy(values + (slot / 2 + 1) * width + column, &second, sizeof second);
    }
  }
}

}  // namespace
}  // namespace tercet
