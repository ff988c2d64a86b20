// The operations that carry state from row to row: causal convolution, and the gated delta rule.
#pragma once

#include "simd.h"

namespace tercet {
namespace {

// Calls body(address, offset, count) for each page's part of a range of a state's floats.
template <class Body>
INLINE void for_pages(const State& state, const int* blocks, size_t first, int count, Body body) {
  size_t page = (state.first + first) / state.page_size;
  int at = (state.first + first) % state.page_size;
  for (int done = 0, part; done < count; done += part, at = 0, ++page) {
    part = lesser(count - done, state.page_size - at);
    const size_t in_pool = page % state.pages * state.blocks + blocks[page / state.pages];
    body(state.pool + in_pool * state.page_size + at, done, part);
  }
}

void read_state(const State& state, const int* blocks, size_t first, int count, float* out) {
  if (!blocks) return void(memset(out, 0, count * sizeof(float)));
  for_pages(state, blocks, first, count,
            [&](float* page, int at, int n) { memcpy(out + at, page, n * sizeof(float)); });
}

void write_state(const State& state, const int* blocks, size_t first, int count, const float* x) {
  for_pages(state, blocks, first, count,
            [&](float* page, int at, int n) { memcpy(page, x + at, n * sizeof(float)); });
}

void causal_conv(const Convolution& op, const StateSpan& span, int column, void* scratch) {
  const int width = lesser(kConvolutionColumns, op.x.width - column), taps = op.weights.capacity;
  auto* history = static_cast<float(*)[kConvolutionColumns]>(scratch);
  auto in_state = [&](int row) { return size_t(row) * op.x.width + column; };
  for (int row = 0; row < op.history; ++row)
    read_state(op.state, span.blocks, in_state(row), width, history[row]);
  // The rows of the history, and then those of the span.
  auto input = [&](int row) {
    return row < op.history ? history[row] : op.x[span.row + row - op.history] + column;
  };

  for (int row = 0; row < span.length; ++row) {
    float* out = op.out[span.row + row] + column;
    if (op.bias) memcpy(out, op.bias + column, width * sizeof(float));
    else memset(out, 0, width * sizeof(float));
    for (int tap = 0; tap < taps; ++tap) {
      const float *x = input(row + tap * op.dilation), *weights = op.weights[tap] + column;
      for_vectors(width, [=](int i, int n) {
        store(out + i, fma(load(x + i, n), load(weights + i, n), load(out + i, n)), n);
      });
    }
  }
  for (const StateSave* save = span.saves; save < span.saves + span.save_count; ++save)
    for (int row = 0; row < op.history; ++row)
      write_state(op.state, save->blocks, in_state(row), width, input(save->rows + row));
}

// The columns of a head's state do not affect each other. So a few at a time stay in L1 while the
// whole span passes, and the state is stored as such tiles: [heads, tiles, key_dim, columns].
constexpr int kDeltaVectors = 2, kDeltaColumns = kDeltaVectors * kLanes;

struct DeltaTile {
  float values[kMaxHeadDim][kDeltaColumns];

  void read(const DeltaRule& op, const int* blocks, size_t first, int columns) {
    if (columns == kDeltaColumns)
      return read_state(op.state, blocks, first, op.key_dim * columns, *values);
    memset(values, 0, op.key_dim * sizeof values[0]);
    for (int i = 0; i < op.key_dim; ++i)
      read_state(op.state, blocks, first + i * columns, columns, values[i]);
  }

  void write(const DeltaRule& op, const int* blocks, size_t first, int columns) const {
    if (columns == kDeltaColumns)
      return write_state(op.state, blocks, first, op.key_dim * columns, *values);
    for (int i = 0; i < op.key_dim; ++i)
      write_state(op.state, blocks, first + i * columns, columns, values[i]);
  }
};

static_assert(sizeof(DeltaTile) <= kScratchBytes);

void delta_rule_tile(const DeltaRule& op, const StateSpan& span, int head, int column,
                     DeltaTile& tile) {
  const int dim = op.key_dim, columns = lesser(kDeltaColumns, op.value_dim - column);
  const int to_query = head / (op.heads / op.key_heads) * dim, to_key = op.key_heads * dim;
  const int to_beta = 2 * to_key + head, to_values = head * op.value_dim + column;
  const size_t first = size_t(to_values) * dim;
  tile.read(op, span.blocks, first, columns);

  // k @ S. For later rows, the pass that updates S computes it, in this same order.
  Floats recalled[kDeltaVectors] = {};
  const float* first_key = op.prepared[span.row] + to_query + to_key;
  for (int i = 0; i < dim; ++i)
    UNROLL for (int v = 0; v < kDeltaVectors; ++v)
      recalled[v] = fma(splat(first_key[i]), load(tile.values[i] + v * kLanes), recalled[v]);

  const StateSave *save = span.saves, *saves_end = save + span.save_count;
  for (int done = 1; done <= span.length; ++done) {
    const int row = span.row + done - 1;
    const float *query = op.prepared[row] + to_query, *key = query + to_key;
    const float* next_key = done < span.length ? key + op.prepared.stride : key;
    const float beta = op.prepared[row][to_beta];
    const Floats decay = splat(op.prepared[row][to_beta + op.heads]);
    float row_values[kDeltaColumns] = {};
    for_vectors(columns, [&](int i, int n) {
      store(row_values + i, load(op.values[row] + to_values + i, n));
    });
    Floats delta[kDeltaVectors], result[kDeltaVectors];
    UNROLL for (int v = 0; v < kDeltaVectors; ++v) {
      delta[v] = (load(row_values + v * kLanes) - recalled[v] * decay) * beta;
      recalled[v] = result[v] = Floats{};
    }
    for (int i = 0; i < dim; ++i) {
      const Floats k = splat(key[i]), q = splat(query[i]), next = splat(next_key[i]);
      UNROLL for (int v = 0; v < kDeltaVectors; ++v) {
        const Floats s = fma(k, delta[v], load(tile.values[i] + v * kLanes) * decay);
        store(tile.values[i] + v * kLanes, s);
        result[v] = fma(q, s, result[v]);
        recalled[v] = fma(next, s, recalled[v]);
      }
    }
    UNROLL for (int v = 0; v < kDeltaVectors; ++v) store(row_values + v * kLanes, result[v]);
    for_vectors(columns, [&](int i, int n) {
      store(op.out[row] + to_values + i, load(row_values + i), n);
    });
    for (; save < saves_end && save->rows == done; ++save)
      tile.write(op, save->blocks, first, columns);
  }
}

void delta_rule(const DeltaRule& op, const StateSpan& span, int head, void* scratch) {
  for (int column = 0; column < op.value_dim; column += kDeltaColumns)
    delta_rule_tile(op, span, head, column, *static_cast<DeltaTile*>(scratch));
}

}  // namespace
}  // namespace tercet
