// An encoder's attention: within each span, and with no cache.
#pragma once

#include "softmax.h"

namespace tercet {
namespace {

// A right-hand side for `matmul`.
struct DenseWords {
  static constexpr int kRunWords = kMaxHeadDim;
  const uint32_t* words;
  ptrdiff_t stride;

  INLINE const uint32_t* at(int, int column) const { return words + column; }
  INLINE void prefetch(int, int, ptrdiff_t) const {}
};

// A KV tile of `n` rows is packed as keys, [padded(head_dim) / kPerWord, padded(n)], and then
// values, [padded(n) / kPerWord, padded(head_dim)]. The padding is zeros.
template <class Math>
struct SpanKernel {
  static constexpr int kPerWord = Math::kPerWord;

  struct Scratch {
    typename Math::Left queries[kAttentionRows][kMaxHeadDim];
    float sums[kAttentionRows * kMaxHeadDim];
  };
  static_assert(sizeof(Scratch) <= kScratchBytes);

  static int packed_words(int head_dim) { return 2 * padded(head_dim) / kPerWord; }

  static INLINE Bits stored_bits(Floats x) { return kPerWord == 2 ? to_bfloat16(x) : (Bits)x; }

  static void pack(const SpanAttention& op, const SpanTask& task) {
    const int dim = op.head_dim, width = padded(dim), columns = padded(task.count);
    uint32_t* keys = task.packed + size_t(task.first) * packed_words(dim);
    uint32_t* values = keys + width / kPerWord * columns;
    memset(keys, 0, columns * packed_words(dim) * sizeof *keys);
    for (int slot = 0; slot < task.count; ++slot) {
      const int row = task.span_row + task.first + slot;
      const float *key = op.keys[row] + task.head * dim, *value = op.values[row] + task.head * dim;
      for_vectors(dim, [&](int i, int n) {
        const Bits bits = stored_bits(load(key + i, n));
        UNROLL for (int lane = 0; lane < kLanes; lane += kPerWord)
          keys[(i + lane) / kPerWord * columns + slot] =
              kPerWord == 2 ? bits[lane] | bits[lane + kPerWord - 1] << 16 : bits[lane];
        uint32_t* words = values + slot / kPerWord * width + i;
        const Bits own = stored_bits(load(value + i, n)) << slot % kPerWord * 16;
        store_bits(words, load_bits(words) | own);
      });
    }
  }

  static void attend(const SpanAttention& op, const SpanTask& task, void* memory) {
    auto& scratch = *static_cast<Scratch*>(memory);
    const int dim = op.head_dim, width = padded(dim), first_row = task.span_row + task.first;
    for (int row = 0; row < task.count; ++row) {
      const float* query = op.queries[first_row + row] + task.head * dim;
      for_vectors(dim, [&](int i, int n) {
        Math::store_left(scratch.queries[row] + i, load(query + i, n) * (op.scale * kLog2E));
      });
    }
    memset(scratch.sums, 0, task.count * width * sizeof(float));
    OnlineSoftmax<Math> softmax[kAttentionRows];
    auto begin_of = [&](int row) { return larger(0, task.first + row + 1 - op.window); };
    auto end_of = [&](int row) {
      return lesser(task.span_length, task.first + row + (op.causal ? 1 : op.window));
    };

    const int end = end_of(task.count - 1);
    for (int base = begin_of(0) / kKvTile * kKvTile; base < end; base += kKvTile) {
      const int stride = padded(lesser(kKvTile, task.span_length - base));
      const uint32_t* keys = task.packed + size_t(base) * packed_words(dim);
      const uint32_t* values = keys + width / kPerWord * stride;
      for (int row = 0; row < task.count; row += kTileRows) {
        const int rows = lesser(kTileRows, task.count - row);
        const int skipped = larger(0, begin_of(row) - base) / kPadding * kPadding;
        const int seen = lesser(kKvTile, end_of(row + rows - 1) - base) - skipped;
        if (seen <= 0) continue;
        alignas(64) float scores[kTileRows][kKvTile];
        alignas(64) typename Math::Left weights[kTileRows][kKvTile];
        float* sums = scratch.sums + row * width;
        matmul(rows, padded(seen),
               Matmul<kMaxHeadDim, Math>{scratch.queries[row], ceil_div(dim, kPerWord), *scores,
                                         kKvTile, false},
               DenseWords{keys + skipped, stride});
        for (int r = 0, at = base + skipped; r < rows; ++r)
          softmax[row + r].raise_shift(scores[r], padded(seen), begin_of(row + r) - at,
                                       end_of(row + r) - at, sums + r * width, width);
        for (int r = 0; r < rows; ++r) {
          auto put = [&](int i, Floats weight) { Math::store_left(weights[r] + i, weight); };
          softmax[row + r].weigh(scores[r], padded(seen), put);
        }
        matmul(rows, width,
               Matmul<kKvTile, Math>{*weights, ceil_div(seen, kPerWord), sums, width, true},
               DenseWords{values + skipped / kPerWord * width, width});
      }
    }

    for (int row = 0; row < task.count; ++row) {
      const float scale = 1 / sum_of(softmax[row].total), *sums = scratch.sums + row * width;
      float* out = op.out[first_row + row] + task.head * dim;
      for_vectors(dim, [&](int i, int n) { store(out + i, load(sums + i) * scale, n); });
    }
  }
};

template <class Math>
constexpr SpanAttentionKernels kSpanAttention = {
    SpanKernel<Math>::packed_words, SpanKernel<Math>::pack, SpanKernel<Math>::attend};

}  // namespace
}  // namespace tercet
