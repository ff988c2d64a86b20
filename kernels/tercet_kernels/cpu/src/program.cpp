#include "program.h"

#include <algorithm>
#include <cstring>

namespace tercet {
namespace {

// Fewer rows than this are not worth another thread's time.
constexpr int kRowsInPiece = 8;

// Reads a row out of the panels, so that a tied embedding table is held only once.
void unpack_row(const Matrix& table, int row, float* out) {
  const size_t panel = row / kPanel;
  const Pair* pairs = table.panels + panel * pieces(table.inputs, 2) * kPanel + row % kPanel;
  for (int i = 0; i < table.inputs; ++i) {
    const Pair pair = pairs[i / 2 * kPanel], bits = i % 2 ? pair & 0xffff0000 : pair << 16;
    std::memcpy(out + i, &bits, sizeof bits);
  }
}

}  // namespace

Program::Program(Processor& processor, int max_rows, int max_spans)
    : kernels_(processor.kernels),
      pool_(processor.pool),
      max_rows_(max_rows),
      max_spans_(max_spans) {}

int Program::count(const Rows& rows) const {
  return int(rows.sampled ? last_rows_.size() : places_.size());
}

template <class Body>
void Program::for_rows(const Rows& rows, const Body& body) {
  const int total = count(rows);
  pool_.for_each(pieces(total, kRowsInPiece), [&](int piece, int) {
    const int end = std::min(total, (piece + 1) * kRowsInPiece);
    for (int row = piece * kRowsInPiece; row < end; ++row) body(row);
  });
}

void Program::embed(Matrix table, Rows out) {
  check(out, table.inputs, false);
  require(hidden_ == 0 || hidden_ == table.inputs, "embedding tables differ in width");
  vocabulary_ = std::min(vocabulary_, table.outputs);
  hidden_ = table.inputs;
  operations_.push_back([this, table, out] {
    for_rows(out, [&](int row) {
      const int id = batch_.token_ids[row];
      if (id >= 0) return unpack_row(table, id, out[row]);
      std::copy_n(batch_.embeddings[-1 - id], out.width, out[row]);
    });
  });
}

void Program::linear(Rows x, Matrix matrix, Rows out) {
  check(x, matrix.inputs, x.sampled);
  check(out, matrix.outputs, x.sampled);
  const size_t row_bytes = size_t(padded(x.width)) * kernels_.operand_bytes;
  operands_.resize(std::max(operands_.size(), x.capacity * row_bytes / sizeof(CacheLine) + 1));
  operations_.push_back([this, x, matrix, out, row_bytes] {
    char* operands = reinterpret_cast<char*>(operands_.data());
    for_rows(x,
             [&](int row) { kernels_.to_operands(x[row], x.width, operands + row * row_bytes); });
    const int rows = count(x), groups = pieces(rows, kLinearRows);
    pool_.for_each(pieces(matrix.outputs, kPanel) * groups, [&](int piece, int) {
      const int group = piece % groups;
      const int row = rows * group / groups, end = rows * (group + 1) / groups;
      kernels_.linear(matrix, piece / groups, operands + row * row_bytes, end - row, out[row]);
    });
  });
}

void Program::rms_norm(Rows x, Rows weight, float eps, Rows out) {
  for (const Rows& rows : {x, out}) check(rows, weight.width, x.sampled);
  operations_.push_back([this, x, weight, eps, out] {
    for_rows(x, [&](int row) { kernels_.rms_norm(x[row], weight.data, eps, x.width, out[row]); });
  });
}

void Program::add_rms_norm(Rows x, Rows residual, Rows weight, float eps, Rows out, Rows total) {
  for (const Rows& rows : {x, residual, out, total}) check(rows, weight.width, x.sampled);
  operations_.push_back([this, x, residual, weight, eps, out, total] {
    for_rows(x, [&](int row) {
      kernels_.add(x[row], residual[row], x.width, total[row]);
      kernels_.rms_norm(total[row], weight.data, eps, x.width, out[row]);
    });
  });
}

void Program::gated_silu(Rows gate_up, Rows out) {
  check(gate_up, 2 * out.width, out.sampled);
  check(out, out.width, out.sampled);
  operations_.push_back([this, gate_up, out] {
    for_rows(out, [&](int row) {
      kernels_.gated_silu(gate_up[row], gate_up[row] + out.width, out.width, out[row]);
    });
  });
}

void Program::rope_and_store(Rows qkv, Rows rotations, Cache cache, Rows out) {
  const int heads = out.width / cache.head_dim;
  check(qkv, (heads + 2 * cache.kv_heads) * cache.head_dim, false);
  check(out, heads * cache.head_dim, false);
  require(rotations.width == cache.head_dim, "the rotations do not fit the heads");
  positions_ = std::min(positions_, rotations.capacity);
  blocks_ = std::min(blocks_, cache.blocks);
  operations_.push_back([this, qkv, rotations, cache, out, heads] {
    for_rows(qkv, [&](int row) {
      const auto [position, block] = places_[row];
      kernels_.rope_and_store(qkv[row], rotations[position], heads, cache, block,
                              position % kBlockSize, out[row]);
    });
  });
}

void Program::attention(Rows queries, Cache cache, float scale, Rows out) {
  const int group = queries.width / (cache.kv_heads * cache.head_dim),
            heads = group * cache.kv_heads;
  for (const Rows& rows : {queries, out}) check(rows, heads * cache.head_dim, false);
  blocks_ = std::min(blocks_, cache.blocks);
  operations_.push_back([this, queries, cache, scale, out, group, heads] {
    // Head by head, so that each thread's run of pieces has a like share of every span.
    attention_pieces_.clear();
    for (int kv_head = 0; kv_head < cache.kv_heads; ++kv_head) {
      int row = 0;
      for (const Span& span : batch_.spans) {
        for (int first = 0, all = span.length * group; first < all; first += kAttentionRows)
          attention_pieces_.push_back({queries[row], out[row], span.blocks.data(), span.start,
                                       heads, kv_head, first, std::min(kAttentionRows, all - first),
                                       scale});
        row += span.length;
      }
    }
    pool_.for_each(int(attention_pieces_.size()),
                   [&](int piece, int) { kernels_.attention(cache, attention_pieces_[piece]); });
  });
}

void Program::sampled_rows(Rows x, Rows out) {
  check(x, out.width, false);
  check(out, out.width, true);
  operations_.push_back([this, x, out] {
    for_rows(out, [&](int row) { std::copy_n(x[last_rows_[row]], x.width, out[row]); });
  });
}

int Program::run(Batch batch) {
  check(batch);
  batch_ = std::move(batch);
  places_.clear();
  last_rows_.clear();
  for (const Span& span : batch_.spans) {
    for (int position = span.start; position < span.start + span.length; ++position)
      places_.push_back({position, span.blocks[position / kBlockSize]});
    if (span.samples) last_rows_.push_back(int(places_.size()) - 1);
  }
  for (const auto& operation : operations_) operation();
  return int(last_rows_.size());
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
          "the ready embeddings have the wrong width");
  for (int id : batch.token_ids)
    require(-batch.embeddings.capacity <= id && id < vocabulary_, "a token id is out of range");
  size_t rows = 0;
  for (const Span& span : batch.spans) {
    require(span.start >= 0 && span.length > 0 && span.length <= positions_ - span.start,
            "a span's positions are out of range");
    require(size_t(span.start + span.length) <= span.blocks.size() * kBlockSize,
            "a span has outgrown its block table");
    for (int block : span.blocks) require(0 <= block && block < blocks_, "a block is out of range");
    rows += span.length;
  }
  require(rows == batch.token_ids.size(), "the spans do not cover the tokens");
}

}  // namespace tercet
