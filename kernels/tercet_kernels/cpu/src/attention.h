// Paged attention with online softmax.
#pragma once

#include <type_traits>

#include "int8_cache.h"
#include "kv_tile.h"
#include "softmax.h"

namespace tercet {
namespace {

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
template <bool Int8>
class AttentionKernel {
  using Math = std::conditional_t<Int8, Int16Math, Bfloat16Math>;
  using Left = typename Math::Left;

 public:
  struct Scratch {
    Left queries[kAttentionRows][kMaxHeadDim];
    float merged[kAttentionRows * partial_floats(kMaxHeadDim)];
    float partials[kAttentionRows * partial_floats(kMaxHeadDim)];
    Pair latent_values[kKvTileBlocks][key_block_pairs(kMaxHeadDim)];
  };

  INLINE AttentionKernel(const Attention& op, const AttentionTask& task, void* scratch)
      : op_(op),
        task_(task),
        scratch_(*static_cast<Scratch*>(scratch)),
        width_(padded(op.cache.value_dim)) {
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
    OnlineSoftmax<Math> softmax;
    Int16Row query;  // with an int8 cache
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
    if constexpr (Int8) {
      float rotated[kMaxHeadDim];
      for_vectors(dim, [&](int i, int n) { store(rotated + i, load(query + i, n)); });
      const int gain = hadamard(rotated, dim), count = ceil_div(dim, kLanes) * kLanes;
      // Only 13 bits, so that the widest head's int32 dot product cannot overflow.
      const float absmax = finite_absmax(rotated, count);
      row.query.quantize(rotated, count, absmax, 8191, scratch_.queries[index]);
      row.query.scale *= scale / gain;
    } else {
      for_vectors(dim, [&](int i, int n) {
        store_operands(scratch_.queries[index] + i, load(query + i, n) * scale);
      });
    }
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
    const int words = key_words(cache.head_dim, Int8);
    const int* table = earliest->token.blocks + base / kBlockSize;
    const Pair *keys[kKvTileBlocks], *values[kKvTileBlocks], *next[kKvTileBlocks];
    for (int i = 0; i < blocks.count; ++i) {
      keys[i] = keys_of(cache, table[blocks.indexes[i]], task_.kv_head);
      values[i] = keys[i] + (latent ? 0 : words);
    }
    // Sparse attention's next blocks are not known yet, so it prefetches these ones' values.
    for (int i = 0; sparse && i < kKvTileBlocks; ++i) next[i] = values[i % blocks.count];
    if (!sparse) find_next_tile(first + count, *earliest, base, next);
    for (int i = 0; Int8 && i < kKvTileBlocks; ++i)  // the scales, which no matmul reads
      prefetch_line(next[i] + 2 * words), prefetch_line(next[i] + 2 * words + kBlockSize);

    const int columns = blocks.count * kBlockSize, skipped = base + blocks.indexes[0] * kBlockSize;
    const Matmul<kMaxHeadDim, Math> args{scratch_.queries[first],
                                         ceil_div(cache.head_dim, Math::kPerWord), *scores_, kKvTile,
                                         false};
    matmul(count, columns, args, Keys{{next, 0}, keys});
    float* sums = partial_of(op_, partials_, first).sums;
    for (int r = 0; r < count; ++r) {
      if constexpr (Int8) scale_scores(rows[r].query, keys, blocks.count, scores_[r]);
      if (sparse) mask_scores(masks[r], blocks, scores_[r]);
      rows[r].softmax.raise_shift(scores_[r], columns, sparse ? 0 : rows[r].begin - skipped,
                                  sparse ? columns : rows[r].end - skipped,
                                  sums + r * partial_floats(width_), width_);
    }
    for (int i = 0; latent && i < blocks.count; ++i)
      values[i] = latent_values(keys[i], blocks.indexes[i]);
    const size_t prefetched = latent || sparse ? 0 : blocks.count * words / kStrip;
    const Values<Math> right{{next, prefetched}, values, width_};
    if constexpr (Int8) add_int8_values(rows, count, blocks.count, right, sums);
    else add_values(rows, count, blocks, right, sums);
  }

  // The blocks that will be read after those of `row` at `base`: by the next row that has others,
  // by the next KV tile, or by the next task.
  INLINE void find_next_tile(int next_row, const Row& row, int base, const Pair** blocks) const {
    const Token* token = &row.token;
    int head = task_.kv_head;
    if (next_row < task_.count && !share_kv_tile(*token, rows_[next_row].token, base)) {
      token = &rows_[next_row].token;
    } else if (base += kKvTile; base < end_) {
      token = &rows_[0].token;
    } else if (task_.next) {
      token = &token_of(op_, *task_.next, 0), head = task_.next->kv_head, base = 0;
    }
    const int last = (op_.bidirectional ? token->visible_end - 1 : token->position) / kBlockSize;
    const int first = larger(base, token->position + 1 - op_.window) / kBlockSize;
    for (int i = 0; i < kKvTileBlocks; ++i)
      blocks[i] = keys_of(op_.cache, token->blocks[lesser(first + i, last)], head);
  }

  INLINE void add_values(Row* rows, int count, const Blocks& blocks, Values<Math> right,
                         float* sums) {
    for (int r = 0; r < count; ++r) {
      rows[r].softmax.weigh(scores_[r], blocks.count * kBlockSize,
                            [&](int i, Floats weight) { store_operands(weights_[r] + i, weight); });
    }
    const int pairs = blocks.keys / 2, stride = partial_floats(width_);
    if (pairs > 0)
      matmul(count, width_, Matmul<kKvTile>{*weights_, pairs, sums, stride, true}, right);
    if (blocks.keys % 2 == 0) return;
    // The last value is paired with a slot that may be unwritten, and 0 times NaN is not 0.
    alignas(64) Pair alone[kMaxHeadDim];
    const Pair* last = right.values[blocks.keys / kBlockSize] + pairs % (kBlockSize / 2) * width_;
    for (int i = 0; i < width_; i += kLanes) store_bits(alone + i, load_bits(last + i) & 0xffff);
    last = alone, right.values = &last;
    matmul(count, width_, Matmul<kKvTile>{*weights_ + 2 * pairs, 1, sums, stride, true}, right);
  }

  INLINE void scale_scores(Int16Row query, const Pair* const* keys, int blocks, float* scores) const {
    const int to_scales = 2 * key_words(op_.cache.head_dim, true);
    for (int block = 0; block < blocks; ++block, scores += kBlockSize) {
      UNROLL for (int i = 0; i < kBlockSize; i += kLanes) {
        const auto scales = (Floats)load_bits(keys[block] + to_scales + i);
        store(scores + i, query.product(load(scores + i)) * scales);
      }
    }
  }

  // Each weight takes its value's scale, and a row's weights are then rounded to int16.
  INLINE void add_int8_values(Row* rows, int count, int blocks, const Values<Math>& right,
                              float* sums) {
    const int columns = blocks * kBlockSize, to_scales = key_words(width_, true) + kBlockSize;
    Floats maxima[kTileRows];
    for (int r = 0; r < count; ++r) {
      Floats highest{};
      rows[r].softmax.weigh(scores_[r], columns, [&](unsigned i, Floats weight) {
        const uint32_t* block = right.values[i / kBlockSize];
        const auto scale = (Floats)load_bits(block + to_scales + i % kBlockSize);
        weight = select(weight > 0.f, weight * scale, Floats{});  // an unwritten scale may be NaN
        highest = greater(highest, weight);
        store(scores_[r] + i, weight);
      });
      maxima[r] = highest;
    }
    Int16Row weights[kTileRows];
    for (int r = 0; r < count; ++r)
      weights[r].quantize(scores_[r], columns, max_of(maxima[r]), 32767, weights_[r]);
    alignas(64) float dots[kTileRows * kMaxHeadDim];
    const Matmul<kKvTile, Math> args{*weights_, columns / 4, dots, width_, false};
    matmul(count, width_, args, right);
    for (int r = 0; r < count; ++r, sums += partial_floats(width_)) {
      const Int16Row row = weights[r];
      for (int i = 0; i < width_; i += kLanes)
        store(sums + i, load(sums + i) + row.product(load(dots + r * width_ + i)));
    }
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
  alignas(64) Left weights_[kTileRows][kKvTile];
};

template <class Body>
INLINE void with_kernel(const Attention& op, const AttentionTask& task, void* scratch, Body body) {
  static_assert(sizeof(AttentionKernel<false>::Scratch) <= kScratchBytes);
  op.cache.int8 ? body(AttentionKernel<true>(op, task, scratch))
                : body(AttentionKernel<false>(op, task, scratch));
}

void attention(const Attention& op, const AttentionTask& task, void* scratch) {
  with_kernel(op, task, scratch, [](auto&& kernel) { kernel.run(); });
}

INLINE float* partials_of(const Attention& op, const AttentionTask& task, int partition) {
  return task.partials + size_t(partition) * task.count * partial_floats(op.cache.value_dim);
}

void attend_partitions(const Attention& op, const AttentionTask& task, int first, int end,
                       void* scratch) {
  with_kernel(op, task, scratch, [&](auto&& kernel) {
    for (int partition = first; partition < end; ++partition)
      kernel.run_partition(task.first_partition + partition, partials_of(op, task, partition));
  });
}

void merge_partitions(const Attention& op, const AttentionTask& task) {
  for (int partition = 1; partition < task.partitions; ++partition)
    merge_rows(op, task.count, task.partials, partials_of(op, task, partition));
  write_results(op, task, task.partials);
}

}  // namespace
}  // namespace tercet
