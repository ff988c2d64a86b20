// Paged attention with online softmax.
#pragma once

#include "softmax.h"

namespace tercet {
namespace {

// Right-hand sides for `matmul`. Keys prefetch their KV tile's values, and values the next keys.
struct Keys {
  const Pair* const* blocks;
  ptrdiff_t to_values;

  static constexpr int kRunWords = kMaxHeadDim / 2, stride = kBlockSize;
  INLINE const Pair* at(int, unsigned column) const {
    return blocks[column / kBlockSize] + column % kBlockSize;
  }
  INLINE void prefetch(const Pair* start, ptrdiff_t pair) const {
    prefetch_line(start + pair * stride + to_values);
  }
};

struct Values {
  const Pair* const* blocks;  // the values of this KV tile's blocks, then the keys of the next's
  ptrdiff_t stride, to_next_keys = 0;

  static constexpr int kRunWords = kBlockSize / 2;
  INLINE const Pair* at(int block, int column) {
    to_next_keys = blocks[kKvTileBlocks + block] - blocks[block];
    return blocks[block] + column;
  }
  INLINE void prefetch(const Pair* start, ptrdiff_t pair) const {
    prefetch_line(start + pair * stride + to_next_keys);
  }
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
  typedef int16_t Halves __attribute__((vector_size(16)));
  auto load_finite = [](const Pair* pairs) {
    Halves v;
    memcpy(&v, pairs, sizeof v);
    return v & ((v & 0x7f80) != 0x7f80);
  };
  for (int column = 0; column < width; column += 4, keys += 2 * kBlockSize) {
    UNROLL for (int slot = 0; slot < kBlockSize; slot += 4) {
      // Each has four tokens' values for two columns.
      const Halves a = load_finite(keys + slot), b = load_finite(keys + kBlockSize + slot);
      const Halves first = {a[0], a[2], a[1], a[3], b[0], b[2], b[1], b[3]};
      const Halves second = {a[4], a[6], a[5], a[7], b[4], b[6], b[5], b[7]};
      memcpy(values + slot / 2 * width + column, &first, sizeof first);
      memcpy(values + (slot / 2 + 1) * width + column, &second, sizeof second);
    }
  }
}

// One query's result over some of its keys. See `partial_floats`.
struct Partial {
  float* sums;
  int width;

  INLINE float& shift() const { return sums[width]; }
  INLINE float& total() const { return sums[width + 1]; }

  // A partition of which the query sees nothing changes no bit, so it may as well be left out.
  INLINE void merge(const Partial& later) const {
    const bool rises = later.shift() > shift();
    const float higher = rises ? later.shift() : shift(), lower = rises ? shift() : later.shift();
    const float factor = exp(splat((lower - higher) * kLn2))[0];
    const Partial &high = rises ? later : *this, &low = rises ? *this : later;
    for (int i = 0; i < width; i += kLanes)
      store(sums + i, fma(load(low.sums + i), splat(factor), load(high.sums + i)));
    total() = low.total() * factor + high.total();
    shift() = higher;
  }
};

// A task's row is one query head of one token.
INLINE const Token& token_of(const Attention& op, const AttentionTask& task, int row) {
  return task.tokens[(task.first + row) / (op.heads / op.cache.kv_heads)];
}

INLINE int head_of(const Attention& op, const AttentionTask& task, int row) {
  const int gqa_group = op.heads / op.cache.kv_heads;
  return task.kv_head * gqa_group + (task.first + row) % gqa_group;
}

// `partials` is [task.count, partial_floats].
INLINE Partial partial_of(const Attention& op, float* partials, int row) {
  return {partials + row * partial_floats(op.cache.value_dim), padded(op.cache.value_dim)};
}

INLINE void write_results(const Attention& op, const AttentionTask& task, float* partials) {
  for (int row = 0; row < task.count; ++row) {
    const Partial result = partial_of(op, partials, row);
    const int head = head_of(op, task, row);
    float total = result.total();
    if (op.sinks) total += exp(splat(op.sinks[head] - result.shift() / kLog2E))[0];
    const float scale = 1 / total;
    float* out = op.out[token_of(op, task, row).row] + head * op.cache.value_dim;
    for_vectors(op.cache.value_dim,
                [&](int i, int n) { store(out + i, load(result.sums + i) * scale, n); });
  }
}

INLINE void merge_rows(const Attention& op, int rows, float* partials, float* later) {
  for (int row = 0; row < rows; ++row)
    partial_of(op, partials, row).merge(partial_of(op, later, row));
}

// Runs one AttentionTask.
class AttentionKernel {
 public:
  struct Scratch {
    Operand queries[kAttentionRows][kMaxHeadDim];
    float merged[kAttentionRows * partial_floats(kMaxHeadDim)];
    float partials[kAttentionRows * partial_floats(kMaxHeadDim)];
    Pair latent_values[kKvTileBlocks][key_block_pairs(kMaxHeadDim)];
  };

  INLINE AttentionKernel(const Attention& op, const AttentionTask& task, Scratch& scratch)
      : op_(op), task_(task), scratch_(scratch), width_(padded(op.cache.value_dim)) {
    for (int row = 0; row < task_.count; ++row) {
      start_row(row);
      begin_ = lesser(begin_, rows_[row].begin);
      end_ = larger(end_, rows_[row].end);
    }
  }

  INLINE void run() {
    const int first = begin_ / kPartition;
    for (int partition = first; partition * kPartition < end_; ++partition) {
      run_partition(partition, partition == first ? scratch_.merged : scratch_.partials);
      if (partition > first) merge_rows(op_, task_.count, scratch_.merged, scratch_.partials);
    }
    write_results(op_, task_, scratch_.merged);
  }

  NOINLINE void run_partition(int partition, float* partials) {
    partials_ = partials;
    memset(partials, 0, task_.count * partial_floats(width_) * sizeof(float));
    for (int row = 0; row < task_.count; ++row) rows_[row].softmax = {};
    const int begin = larger(begin_ / kKvTile * kKvTile, partition * kPartition);
    for (int base = begin; base < lesser(end_, (partition + 1) * kPartition); base += kKvTile) {
      // Queries that read the same blocks share a matmul, even across sequences.
      for (int row = 0, rows; row < task_.count; row += rows) {
        const int limit = lesser(kTileRows, task_.count - row);
        rows = 1;
        while (rows < limit && share_matmul(rows_[row].token, rows_[row + rows].token, base))
          ++rows;
        attend(row, rows, base);
      }
    }
    for (int row = 0; row < task_.count; ++row) {
      partial_of(op_, partials, row).shift() = rows_[row].softmax.shift;
      partial_of(op_, partials, row).total() = sum_of(rows_[row].softmax.total);
    }
  }

 private:
  struct Row {
    OnlineSoftmax<Bfloat16Math> softmax;
    Token token;
    int begin, end;  // the positions that it sees
    int next_group;  // in sparse attention, how many of its groups end before this KV tile
  };

  // The blocks of a KV tile that some row sees. Leaving out the others changes no bit of a result,
  // as they would add zeros.
  struct Blocks {
    int indexes[kKvTileBlocks];  // within the KV tile
    int count;
    int keys;  // the slots in them, up to the last that is seen
  };

  typedef uint16_t SlotMasks[kKvTileBlocks];  // a bit for each slot of each block

  INLINE void start_row(int index) {
    const int dim = op_.cache.head_dim;
    Row& row = rows_[index];
    row.token = token_of(op_, task_, index);
    row.begin = larger(0, row.token.position + 1 - op_.window);
    row.end = op_.bidirectional ? row.token.visible_end : row.token.position + 1;
    row.next_group = 0;
    const float* query = op_.queries[row.token.row] + head_of(op_, task_, index) * dim;
    const float scale = op_.scale * kLog2E;
    for_vectors(dim, [&](int i, int n) {
      store_operands(scratch_.queries[index] + i, load(query + i, n) * scale);
    });
  }

  INLINE bool share_matmul(const Token& a, const Token& b, int base) const {
    // Tokens that each see a small part of the cache have few blocks in common.
    if (op_.groups.data && a.position / op_.group_size / 8 > op_.groups.width) return a.row == b.row;
    return share_kv_tile(a, b, base);
  }

  // Adds the KV tile at position `base` to `count` rows that share it.
  INLINE void attend(int first, int count, int base) {
    Row* rows = rows_ + first;
    const Row* earliest = rows;  // the others' tables may lack the blocks that this one sees
    int end = 0;
    for (int r = 0; r < count; ++r) {
      if (rows[r].begin < earliest->begin) earliest = rows + r;
      end = larger(end, lesser(rows[r].end - base, kKvTile));
    }
    const int begin = larger(0, earliest->begin - base);
    if (begin >= end) return;
    const bool sparse = op_.groups.data;
    SlotMasks masks[kTileRows];
    for (int r = 0; sparse && r < count; ++r) {
      if (r == 0 || rows[r].token.row != rows[r - 1].token.row) mark_seen(rows[r], base, masks[r]);
      else memcpy(masks[r], masks[r - 1], sizeof masks[r]);
    }
    Blocks blocks{};
    for (int index = begin / kBlockSize; index * kBlockSize < end; ++index) {
      bool seen = !sparse;
      for (int r = 0; !seen && r < count; ++r) seen = masks[r][index];
      if (!seen) continue;
      blocks.keys = blocks.count * kBlockSize + lesser(kBlockSize, end - index * kBlockSize);
      blocks.indexes[blocks.count++] = index;
    }
    if (blocks.count == 0) return;

    const Cache& cache = op_.cache;
    const bool latent = cache.kind == CacheKind::latent;
    const int to_values = latent ? 0 : key_block_pairs(cache.head_dim);
    const int* table = earliest->token.blocks + base / kBlockSize;
    const int last = (larger(end, earliest->end - base) - 1) / kBlockSize;
    const Pair *keys[kKvTileBlocks], *values[2 * kKvTileBlocks];
    for (int i = 0; i < blocks.count; ++i) {
      const int index = blocks.indexes[i], next = lesser(index + kKvTileBlocks, last);
      keys[i] = keys_of(cache, table[index], task_.kv_head);
      values[i] = keys[i] + to_values;
      values[kKvTileBlocks + i] = keys_of(cache, table[next], task_.kv_head);
    }

    const int columns = blocks.count * kBlockSize, skipped = base + blocks.indexes[0] * kBlockSize;
    matmul(count, columns,
           Matmul<kMaxHeadDim>{scratch_.queries[first], cache.head_dim / 2, *scores_, kKvTile, false},
           Keys{keys, to_values});
    float* sums = partial_of(op_, partials_, first).sums;
    for (int r = 0; r < count; ++r) {
      if (sparse) mask_scores(masks[r], blocks, scores_[r]);
      rows[r].softmax.update(scores_[r], columns, sparse ? 0 : rows[r].begin - skipped,
                             sparse ? columns : rows[r].end - skipped, weights_[r],
                             sums + r * partial_floats(width_), width_);
    }
    for (int i = 0; latent && i < blocks.count; ++i)
      values[i] = latent_values(keys[i], blocks.indexes[i]);
    add_values(count, blocks.keys, values, sums);
  }

  INLINE void add_values(int rows, int keys, const Pair** values, float* sums) {
    const int pairs = keys / 2, stride = partial_floats(width_);
    if (pairs > 0)
      matmul(rows, width_, Matmul<kKvTile>{*weights_, pairs, sums, stride, true},
             Values{values, width_});
    if (keys % 2 == 0) return;
    // The last value is paired with a slot that may be unwritten, and 0 times NaN is not 0.
    alignas(64) Pair alone[kMaxHeadDim];
    const Pair* last = values[keys / kBlockSize] + pairs % (kBlockSize / 2) * width_;
    for (int i = 0; i < width_; i += kLanes)
      store(reinterpret_cast<float*>(alone + i), (Floats)(load_bits(last + i) & 0xffff));
    values[0] = values[kKvTileBlocks] = alone;
    matmul(rows, width_, Matmul<kKvTile>{*weights_ + 2 * pairs, 1, sums, stride, true},
           Values{values, width_});
  }

  // Transposed once for all of the task's rows that read this block.
  INLINE const Pair* latent_values(const Pair* keys, int index) {
    if (transposed_[index] != keys) transpose_latent(keys, width_, scratch_.latent_values[index]);
    transposed_[index] = keys;
    return scratch_.latent_values[index];
  }

  // Sparse attention: the slots of a KV tile that are in the row's groups, or after the last one.
  void mark_seen(Row& row, int base, SlotMasks masks) const {
    memset(masks, 0, sizeof(SlotMasks));
    const int size = op_.group_size;
    auto mark = [&](int group) {
      const int end = lesser(lesser((group + 1) * size, row.end) - base, kKvTile);
      for (int slot = larger(larger(group * size, row.begin) - base, 0); slot < end; ++slot)
        masks[slot / kBlockSize] |= 1 << slot % kBlockSize;
    };
    const float* groups = op_.groups[row.token.row];
    const float first = base / size, last = (base + kKvTile - 1) / size;
    while (row.next_group < op_.groups.width && groups[row.next_group] < first) ++row.next_group;
    for (int i = row.next_group; i < op_.groups.width && first <= groups[i] && groups[i] <= last;)
      mark(int(groups[i++]));
    mark((row.token.position + 1) / size);
  }

  static INLINE void mask_scores(const SlotMasks masks, const Blocks& blocks, float* scores) {
    const Ints lane_bits = (Ints{} + 1) << lane_numbers();
    for (int i = 0; i < blocks.count * kBlockSize; i += kLanes) {
      const int bits = masks[blocks.indexes[i / kBlockSize]] >> i % kBlockSize;
      store(scores + i, select((lane_bits & bits) != 0, load(scores + i), splat(-kInfinity)));
    }
  }

  const Attention& op_;
  const AttentionTask& task_;
  Scratch& scratch_;
  const int width_;                  // of a row's sums
  int begin_ = INT32_MAX, end_ = 0;  // the positions that any row sees
  float* partials_;                  // of the running partition
  const Pair* transposed_[kKvTileBlocks] = {};  // the blocks that scratch_.latent_values holds
  Row rows_[kAttentionRows];
  alignas(64) float scores_[kTileRows][kKvTile];
  alignas(64) Operand weights_[kTileRows][kKvTile];
};

static_assert(sizeof(AttentionKernel::Scratch) <= kScratchBytes);

void attention(const Attention& op, const AttentionTask& task, void* scratch) {
  AttentionKernel(op, task, *static_cast<AttentionKernel::Scratch*>(scratch)).run();
}

INLINE float* partials_of(const Attention& op, const AttentionTask& task, int partition) {
  return task.partials + size_t(partition) * task.count * partial_floats(op.cache.value_dim);
}

void attend_partition(const Attention& op, const AttentionTask& task, int partition,
                      void* scratch) {
  AttentionKernel(op, task, *static_cast<AttentionKernel::Scratch*>(scratch))
      .run_partition(task.first_partition + partition, partials_of(op, task, partition));
}

void merge_partitions(const Attention& op, const AttentionTask& task) {
  for (int partition = 1; partition < task.partitions; ++partition)
    merge_rows(op, task.count, task.partials, partials_of(op, task, partition));
  write_results(op, task, task.partials);
}

}  // namespace
}  // namespace tercet
