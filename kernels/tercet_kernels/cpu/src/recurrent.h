// The operations that carry state from row to row: causal convolution, and the gated delta rule,
// of which Mamba-2's scan is a simpler case.
#pragma once

#include "simd.h"

namespace tercet {
namespace {

// The address of one of a state's floats, and how many are in its page from there on.
struct StatePiece {
  float* data;
  int size;
};

INLINE StatePiece piece_at(const State& state, const int* blocks, size_t index) {
  const size_t page = (state.first + index) / state.page_size;
  const int at = (state.first + index) % state.page_size;
  const size_t in_pool = page % state.pages * state.blocks + blocks[page / state.pages];
  return {state.pool + in_pool * state.page_size + at, state.page_size - at};
}

// GCC would make a memcpy `rep movsq`, which AMD's processors run at half of this speed.
INLINE void copy(const float* x, int count, float* out) {
  for_vectors(count, [=](int i, int n) { store(out + i, load(x + i, n), n); });
}

void read_state(const State& state, const int* blocks, size_t first, int count, float* out) {
  if (!blocks) return void(memset(out, 0, count * sizeof(float)));
  for (int done = 0; done < count;) {
    const StatePiece piece = piece_at(state, blocks, first + done);
    copy(piece.data, lesser(piece.size, count - done), out + done);
    done += piece.size;
  }
}

void write_state(const State& state, const int* blocks, size_t first, int count, const float* x) {
  for (int done = 0; done < count;) {
    const StatePiece piece = piece_at(state, blocks, first + done);
    copy(x + done, lesser(piece.size, count - done), piece.data);
    done += piece.size;
  }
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

  const Rows weights = op.weights;
  const float* bias = op.bias;
  for (int row = 0; row < span.length; ++row) {
    float* out = op.out[span.row + row] + column;
    const float* inputs[kMaxTaps];
    for (int tap = 0; tap < taps; ++tap) inputs[tap] = input(row + tap * op.dilation);
    // The hardware prefetcher does not follow the jump from row to row.
    const float* upcoming = input(op.history + lesser(row + 2, span.length - 1));
    for_vectors(width, [&](int i, int n) {
      prefetch_line(upcoming + i);
      Floats total = bias ? load(bias + column + i, n) : Floats{};
      for (int tap = 0; tap < taps; ++tap)
        total = fma(load(inputs[tap] + i, n), load(weights[tap] + column + i, n), total);
      store(out + i, total, n);
    });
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
  float recalled[kDeltaColumns];  // k @ S, for the next row
  float row[kDeltaColumns];       // a row's values, and then its result

  // Later rows get this from `update`, with the same order of summation.
  // Meanwhile it prefetches as many floats as a tile has, from two places.
  NOINLINE void recall(const float* key, int dim, const float* first, const float* second) {
    Floats sums[kDeltaVectors] = {};
    for (int i = 0; i < dim; ++i) {
      UNROLL for (int at = 0; at < kDeltaColumns; at += kStrip) {
        prefetch_line(first + i * kDeltaColumns + at);
        prefetch_line(second + i * kDeltaColumns + at);
      }
      UNROLL for (int v = 0; v < kDeltaVectors; ++v)
        sums[v] = fma(splat(key[i]), load(values[i] + v * kLanes), sums[v]);
    }
    UNROLL for (int v = 0; v < kDeltaVectors; ++v) store(recalled + v * kLanes, sums[v]);
  }

  // One row's step, in one pass. If it is inlined, GCC keeps the sums in memory.
  NOINLINE void update(const float* query, const float* key, const float* next_key, int dim,
                       float beta, float decay, bool corrects) {
    const float kept = corrects ? decay : 0;
    Floats delta[kDeltaVectors], result[kDeltaVectors] = {}, next[kDeltaVectors] = {};
    UNROLL for (int v = 0; v < kDeltaVectors; ++v)
      delta[v] = (load(row + v * kLanes) - load(recalled + v * kLanes) * kept) * beta;
    for (int i = 0; i < dim; ++i) {
      const Floats q = splat(query[i]), k = splat(key[i]), next_k = splat(next_key[i]);
      UNROLL for (int v = 0; v < kDeltaVectors; ++v) {
        const Floats s = fma(k, delta[v], load(values[i] + v * kLanes) * decay);
        store(values[i] + v * kLanes, s);
        result[v] = fma(q, s, result[v]);
        next[v] = fma(next_k, s, next[v]);
      }
    }
    UNROLL for (int v = 0; v < kDeltaVectors; ++v) {
      store(row + v * kLanes, result[v]);
      store(recalled + v * kLanes, next[v]);
    }
  }

  void read(const DeltaRule& op, const int* blocks, size_t first, int columns) {
    if (columns == kDeltaColumns)
      return read_state(op.state, blocks, first, op.key_dim * columns, *values);
    memset(values, 0, op.key_dim * sizeof values[0]);
    memset(row, 0, sizeof row);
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

  // A decode waits mostly for memory, so the next tile's is fetched during this one's arithmetic.
  const StateSave *save = span.saves, *saves_end = save + span.save_count;
  auto next_tile = [&](const int* blocks) -> const float* {
    const size_t next = first + size_t(columns) * dim;
    return blocks && next < op.state.size ? piece_at(op.state, blocks, next).data : *tile.values;
  };
  tile.recall(op.prepared[span.row] + to_query + to_key, dim, next_tile(span.blocks),
              next_tile(save < saves_end ? save->blocks : nullptr));

  for (int done = 1; done <= span.length; ++done) {
    const int row = span.row + done - 1, last = span.row + span.length - 1;
    // The hardware prefetcher does not follow the jump from row to row.
    const int ahead = lesser(row + 3, last);
    for (int i = 0; i < dim; i += kStrip) {
      prefetch_line(op.prepared[ahead] + to_query + i);
      prefetch_line(op.prepared[ahead] + to_query + to_key + i);
    }
    prefetch_line(op.values[ahead] + to_values);
    prefetch_line(op.out[ahead] + to_values);

    const float* prepared = op.prepared[row];
    copy(op.values[row] + to_values, columns, tile.row);
    tile.update(prepared + to_query, prepared + to_query + to_key,
                op.prepared[lesser(row + 1, last)] + to_query + to_key, dim, prepared[to_beta],
                prepared[to_beta + op.heads], !op.skips);
    for (int i = 0; op.skips && i < columns; ++i)
      tile.row[i] += op.skips[head] * op.values[row][to_values + i];
    copy(tile.row, columns, op.out[row] + to_values);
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
