#include "program.h"

#include <algorithm>
#include <cstring>

namespace tercet {
namespace {

// Fewer rows than this are not worth handing to another thread.
constexpr int kRowsPerTask = 8;

// Reads a row of a packed matrix, so that tied embeddings and the LM head can share one copy.
void unpack_row(const Matrix& table, int row, float* out) {
  const uint32_t* words = words_of(table, row);
  for (int i = 0; i < table.inputs; ++i) {
    if (table.bits == 16) {
      const Pair pair = words[i / 2 * kStrip], bits = i % 2 ? pair & 0xffff0000 : pair << 16;
      std::memcpy(out + i, &bits, sizeof bits);
      continue;
    }
    const int bytes = kGroup * table.bits / 8, byte = i / kGroup * bytes + i % bytes;
    const int shift = byte % 4 * 8 + i % kGroup / bytes * 4;
    const int code = words[byte / 4 * kStrip] >> shift & ((1 << table.bits) - 1);
    const GroupScales& group = groups_of(table, row / kPanel)[i / kGroup];
    out[i] = (code - group.zeros[row % kPanel]) * from_half(group.scales[row % kPanel]);
  }
}

}  // namespace

Program::Program(Processor& processor, int max_rows, int max_spans)
    : kernels_(processor.kernels),
      pool_(processor.pool),
      max_rows_(max_rows),
      max_spans_(max_spans),
      grouped_(processor) {}

int Program::count(const Rows& rows) const {
  return int(rows.sampled ? sampled_.size() : tokens_.size());
}

void Program::record(std::function<void()> operation) {
  open_fusion_.reset();
  operations_.push_back(std::move(operation));
}

void Program::record_by_row(const Rows& rows, std::function<void(int)> row_op) {
  if (!open_fusion_ || open_fusion_->rows.sampled != rows.sampled) {
    auto fused = std::make_shared<FusedRowOps>(FusedRowOps{rows, {}});
    record([this, fused] {
      const int total = count(fused->rows);
      pool_.for_each(ceil_div(total, kRowsPerTask), [&](int task, int) {
        const int end = std::min(total, (task + 1) * kRowsPerTask);
        for (int row = task * kRowsPerTask; row < end; ++row)
          for (const auto& apply : fused->row_ops) apply(row);
      });
    });
    open_fusion_ = fused;
  }
  open_fusion_->row_ops.push_back(std::move(row_op));
}

void Program::embed(Matrix table, Rows out) {
  check(out, table.inputs, false);
  require(hidden_ == 0 || hidden_ == table.inputs, "embedding tables differ in width");
  vocabulary_ = std::min(vocabulary_, table.outputs);
  hidden_ = table.inputs;
  record_by_row(out, [this, table, out](int row) {
    const int id = batch_.token_ids[row];
    if (id >= 0) return unpack_row(table, id, out[row]);
    std::copy_n(batch_.embeddings[-1 - id], out.width, out[row]);
  });
}

void Program::linear(Rows x, Matrix matrix, Rows out) {
  check(x, matrix.inputs, x.sampled);
  check(out, matrix.outputs, x.sampled);
  const LinearKernels format = linear_kernels(kernels_, matrix);
  packed_.resize(std::max(packed_.size(), packed_input_lines(kernels_, matrix, x.capacity)));
  record_by_row(x, [this, x, format](int row) {
    format.convert_row(x[row], x.width, {packed_.data(), count(x)}, row);
  });
  record([this, matrix, out, format] {
    const int rows = count(out), groups = ceil_div(rows, kLinearRows);
    pool_.for_each(ceil_div(matrix.outputs, kPanel) * groups, [&](int task, int) {
      const int group = task % groups;
      const int row = rows * group / groups, end = rows * (group + 1) / groups;
      format.linear(matrix, task / groups, {packed_.data(), rows}, row, end - row, out[row]);
    });
  });
}

void Program::columns(Rows x, std::vector<int> order, Rows out) {
  check(x, x.width, x.sampled);
  check(out, int(order.size()), x.sampled);
  for (int column : order) require(0 <= column && column < x.width, "a column is out of range");
  record_by_row(x, [x, order, out](int row) {
    for (int i = 0; i < out.width; ++i) out[row][i] = x[row][order[i]];
  });
}

void Program::host_call(Rows x, std::function<void(int rows)> call) {
  record([this, x, call] { call(count(x)); });
}

void Program::experts(Rows x, Rows scores, Stack gate_up, Stack down, int top_k, bool normalize,
                      Rows out) {
  require(0 < top_k && top_k <= scores.width, "more experts are chosen than there are");
  grouped_.reserve(x.capacity * top_k, gate_up, down);
  const int intermediate = down[0].inputs;
  require(gate_up[0].outputs == 2 * intermediate, "the experts' matrices do not fit each other");
  check(x, gate_up[0].inputs, x.sampled);
  check(scores, int(down.size()), x.sampled);
  check(out, down[0].outputs, x.sampled);
  expert_weights_.resize(std::max(expert_weights_.size(), size_t(x.capacity) * top_k));
  record_by_row(x, [this, scores, top_k, normalize](int row) {
    choose_experts(scores[row], scores.width, top_k, normalize, &grouped_.choices[row * top_k],
                   &expert_weights_[row * top_k]);
  });
  record([this, x, gate_up, down, top_k, intermediate] {
    grouped_.run(
        count(x) * top_k, gate_up, down, [&](int route) { return x[route / top_k]; },
        [&](float* row) { kernels_.gated_silu(row, row + intermediate, intermediate, row); });
  });
  record_by_row(out, [this, top_k, out](int row) {
    std::fill_n(out[row], out.width, 0.f);
    for (int route = row * top_k; route < (row + 1) * top_k; ++route) {
      const float weight = expert_weights_[route], *result = grouped_.result(route);
      for (int i = 0; i < out.width; ++i) out[row][i] += weight * result[i];
    }
  });
}

void Program::adapters(Rows out) {
  check(out, 1, false);
  record_by_row(out, [this, out](int row) {
    *out[row] = batch_.adapters.empty() ? -1 : float(batch_.adapters[row]);
  });
}

void Program::add_adapted(Rows y, Rows x, Rows adapters, Stack down, Stack up, Rows out) {
  grouped_.reserve(x.capacity, down, up);
  require(down[0].outputs == up[0].inputs, "the adapters' matrices do not fit each other");
  check(x, down[0].inputs, x.sampled);
  check(adapters, 1, x.sampled);
  for (const Rows& rows : {y, out}) check(rows, up[0].outputs, x.sampled);
  adapters_ = std::min(adapters_, int(down.size()));
  record([this, x, adapters, down, up] {
    std::copy_n(adapters.data, count(x), grouped_.choices.begin());
    grouped_.run(count(x), down, up, [&](int row) { return x[row]; }, [](float*) {});
  });
  record_by_row(out, [this, y, adapters, out](int row) {
    if (*adapters[row] >= 0) return kernels_.add(y[row], grouped_.result(row), y.width, out[row]);
    std::copy_n(y[row], y.width, out[row]);
  });
}

void Program::head_norm(Rows x, Rows weights, float eps, Rows out) {
  const int dim = weights.width, normed = weights.capacity * dim;
  require(normed <= x.width, "there are more weights than heads");
  for (const Rows& rows : {x, out}) check(rows, x.width, x.sampled);
  record_by_row(x, [this, x, weights, eps, out, dim, normed](int row) {
    for (int at = 0; at < normed; at += dim)
      kernels_.rms_norm(x[row] + at, weights.data + at, eps, dim, out[row] + at);
    std::copy(x[row] + normed, x[row] + x.width, out[row] + normed);
  });
}

void Program::rms_norm(Rows x, Rows weight, float eps, Rows out) {
  for (const Rows& rows : {x, out}) check(rows, weight.width, x.sampled);
  record_by_row(x, [this, x, weight, eps, out](int row) {
    kernels_.rms_norm(x[row], weight.data, eps, x.width, out[row]);
  });
}

void Program::add_rms_norm(Rows x, Rows residual, Rows weight, float eps, Rows out, Rows total) {
  for (const Rows& rows : {x, residual, total}) check(rows, weight.width, x.sampled);
  record_by_row(x, [this, x, residual, total](int row) {
    kernels_.add(x[row], residual[row], x.width, total[row]);
  });
  rms_norm(total, weight, eps, out);
}

void Program::gated_silu(Rows gate_up, Rows out) {
  check(gate_up, 2 * out.width, out.sampled);
  check(out, out.width, out.sampled);
  record_by_row(out, [this, gate_up, out](int row) {
    kernels_.gated_silu(gate_up[row], gate_up[row] + out.width, out.width, out[row]);
  });
}

void Program::rope_and_store(Rows qkv, Rows rotations, Cache cache, Rows out) {
  const int heads = out.width / cache.head_dim;
  check(qkv, (heads + 2 * cache.kv_heads) * cache.head_dim, false);
  check(out, heads * cache.head_dim, false);
  require(rotations.width == cache.head_dim, "the rotations do not fit the heads");
  positions_ = std::min(positions_, rotations.capacity);
  blocks_ = std::min(blocks_, cache.blocks);
  record_by_row(qkv, [this, qkv, rotations, cache, out, heads](int row) {
    const int position = tokens_[row].position, block = tokens_[row].blocks[position / kBlockSize];
    kernels_.rope_and_store(qkv[row], rotations[position], heads, cache, block,
                            position % kBlockSize, out[row]);
  });
}

void Program::attention(Rows queries, Cache cache, float scale, int window, Rows out) {
  require(0 < window && window <= 1 << 30, "the window is out of range");
  const int group = queries.width / (cache.kv_heads * cache.head_dim),
            heads = group * cache.kv_heads;
  for (const Rows& rows : {queries, out}) check(rows, heads * cache.head_dim, false);
  blocks_ = std::min(blocks_, cache.blocks);
  record([this, queries, cache, scale, window, out, group, heads] {
    // A task is whole tiles of queries, and small enough that every thread gets several tasks.
    const int ideal_size = count(queries) * heads / (4 * pool_.threads());
    const int size = std::clamp(ideal_size / kTileRows * kTileRows, kTileRows, kAttentionRows);
    // KV head first, so that each thread's range of tasks has a similar share of every sequence.
    attention_tasks_.clear();
    for (int kv_head = 0; kv_head < cache.kv_heads; ++kv_head) {
      for (const Range& range : prefix_groups_) {
        for (int first = 0, all = range.count * group; first < all; first += size)
          attention_tasks_.push_back({queries.data, out.data, &by_prefix_[range.first], heads,
                                      kv_head, first, std::min(size, all - first), scale, window});
      }
    }
    pool_.for_each(int(attention_tasks_.size()),
                   [&](int task, int) { kernels_.attention(cache, attention_tasks_[task]); });
  });
}

void Program::sampled_rows(Rows x, Rows out) {
  check(x, out.width, false);
  check(out, out.width, true);
  auto copy = [this, x, out](int row) { std::copy_n(x[sampled_[row]], x.width, out[row]); };
  record_by_row(out, copy);
}

int Program::run(Batch batch) {
  check(batch);
  batch_ = std::move(batch);
  tokens_.clear();
  sampled_.clear();
  for (const Span& span : batch_.spans) {
    for (int position = span.start; position < span.start + span.length; ++position)
      tokens_.push_back({int(tokens_.size()), position, span.blocks.data()});
    for (int back = span.samples; back > 0; --back) sampled_.push_back(int(tokens_.size()) - back);
  }
  group_by_prefix();
  for (const auto& operation : operations_) operation();
  return int(sampled_.size());
}

// Groups sequences by their first KV block, so that attention can share reads of a common prefix.
void Program::group_by_prefix() {
  auto first_block = [](const Token& token) { return token.blocks[0]; };
  by_prefix_ = tokens_;
  std::stable_sort(by_prefix_.begin(), by_prefix_.end(),
                   [&](const Token& a, const Token& b) { return first_block(a) < first_block(b); });
  prefix_groups_.clear();
  for (int i = 0; i < int(by_prefix_.size()); ++i) {
    if (i == 0 || first_block(by_prefix_[i]) != first_block(by_prefix_[i - 1]))
      prefix_groups_.push_back({i, 0});
    ++prefix_groups_.back().count;
  }
}

void Program::check(const Rows& rows, int width, bool sampled) const {
  require(rows.width == width && rows.sampled == sampled &&
              rows.capacity >= (sampled ? max_spans_ : max_rows_),
          "the shapes of an operation's arguments do not agree");
}

void Program::check(const Batch& batch) const {
  require(batch.token_ids.size() <= size_t(max_rows_) && batch.spans.size() <= size_t(max_spans_),
          "the batch is larger than the one that was recorded");
  require(batch.embeddings.capacity == 0 || batch.embeddings.width == hidden_,
          "the input embeddings have the wrong width");
  for (int id : batch.token_ids)
    require(-batch.embeddings.capacity <= id && id < vocabulary_, "a token id is out of range");
  require(batch.adapters.empty() || batch.adapters.size() == batch.token_ids.size(),
          "the adapters do not cover the tokens");
  for (int adapter : batch.adapters) require(adapter < adapters_, "an adapter is out of range");
  size_t rows = 0, samples = 0;
  for (const Span& span : batch.spans) {
    require(span.start >= 0 && span.length > 0 && span.length <= positions_ - span.start,
            "a span's positions are out of range");
    require(size_t(span.start + span.length) <= span.blocks.size() * kBlockSize,
            "a span has outgrown its block table");
    for (int block : span.blocks) require(0 <= block && block < blocks_, "a block is out of range");
    require(0 <= span.samples && span.samples <= span.length, "a span samples rows that it lacks");
    rows += span.length;
    samples += span.samples;
  }
  require(samples <= size_t(max_spans_), "more rows sample than were recorded");
  require(rows == batch.token_ids.size(), "the spans do not cover the tokens");
}

}  // namespace tercet
