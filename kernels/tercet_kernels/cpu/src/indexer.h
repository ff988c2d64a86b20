// The scores by which a sparse attention's indexer chooses groups of tokens.
#pragma once

#include "kv_tile.h"
#include "product.h"

namespace tercet {
namespace {

struct IndexerScratch {
  Operand queries[kTileRows][kMaxHeadDim];
  Pair keys[kKvTileBlocks][key_block_pairs(kMaxHeadDim)];  // in the layout of attention's keys
};

static_assert(sizeof(IndexerScratch) <= kScratchBytes);

// A block has too few keys to fill a matmul's columns, so they are gathered from many blocks.
INLINE void gather_keys(const Cache& cache, const int* table, int first, int count,
                        IndexerScratch& scratch) {
  for (int key = 0; key < count; ++key) {
    const int position = (first + key + 1) * cache.group_size - 1;
    const Pair* from = keys_of(cache, table[position / kBlockSize], 0) +
                       position % kBlockSize / cache.group_size * padded(cache.head_dim) / 2;
    Pair* to = scratch.keys[key / kBlockSize] + key % kBlockSize;
    for (int pair = 0, pairs = cache.head_dim / 2; pair < pairs; ++pair)
      to[pair * kBlockSize] = from[pair];
  }
}

void score_groups(const Rows& queries, const Cache& cache, const Token* tokens, int count,
                  float* scores, int stride, void* memory) {
  auto& scratch = *static_cast<IndexerScratch*>(memory);
  const int dim = cache.head_dim, heads = queries.width / dim;
  const int groups = (tokens[count - 1].position + 1) / cache.group_size;
  const Pair* blocks[kKvTileBlocks];
  for (int i = 0; i < kKvTileBlocks; ++i) blocks[i] = scratch.keys[i];
  alignas(64) float products[kTileRows][kKvTile];

  for (int first = 0; first < groups; first += kKvTile) {
    const int keys = lesser(kKvTile, groups - first);
    gather_keys(cache, tokens->blocks, first, keys, scratch);
    for (int row = 0; row < count * heads; row += kTileRows) {  // a row is a head of a token
      const int rows = lesser(kTileRows, count * heads - row);
      for (int r = 0; r < rows; ++r) {
        const float* query = queries[tokens[(row + r) / heads].row] + (row + r) % heads * dim;
        for_vectors(
            dim, [&](int i, int n) { store_operands(scratch.queries[r] + i, load(query + i, n)); });
      }
      matmul(rows, padded(keys),
             Matmul<kMaxHeadDim>{*scratch.queries, dim / 2, *products, kKvTile, false},
             Keys{{blocks, 0}, blocks});
      for (int r = 0; r < rows; ++r) {
        float* total = scores + size_t((row + r) / heads) * stride + first;
        const bool first_head = (row + r) % heads == 0;
        for_vectors(keys, [&](int i, int n) {
          const Floats relu = greater(Floats{}, load(products[r] + i));
          store(total + i, first_head ? relu : load(total + i, n) + relu, n);
        });
      }
    }
  }
}

}  // namespace
}  // namespace tercet
