#include "program.h"

#include <algorithm>

namespace tercet {
namespace {

// Of row-wise operations. One row is not worth handing to another thread.
constexpr int kMinTaskRows = 2, kMaxTaskRows = 8;

}  // namespace

Program::Program(Processor& processor, int max_rows, int max_spans, int max_positions)
    : kernels_(processor.kernels),
      pool_(processor.pool),
      limits_{max_rows, max_spans, std::clamp(max_positions, 0, kMaxPositions)},
      scratch_(processor.scratch),
      packed_(processor.packed),
      grouped_(processor) {}

void Program::record(std::function<void()> operation) {
  open_fusion_.reset();
  operations_.push_back(std::move(operation));
}

void Program::record_by_row(const Rows& rows, std::function<void(int)> row_op) {
  if (!open_fusion_ || open_fusion_->rows.sampled != rows.sampled) {
    auto fused = std::make_shared<FusedRowOps>(FusedRowOps{rows, {}});
    record([this, fused] {
      const int total = count(fused->rows);
      const int size = std::clamp(ceil_div(total, pool_.threads()), kMinTaskRows, kMaxTaskRows);
      pool_.for_each(ceil_div(total, size), [&](int task, int) {
        for (int row = task * size; row < std::min(total, (task + 1) * size); ++row)
          for (const auto& apply : fused->row_ops) apply(row);
      });
    });
    open_fusion_ = fused;
  }
  open_fusion_->row_ops.push_back(std::move(row_op));
}

int Program::run(Batch batch) {
  limits_.check(batch);
  batch_ = std::move(batch);
  places_.clear();
  sampled_.clear();
  for (const Span& span : batch_.spans) {
    for (int i = 0; i < span.length; ++i) places_.push_back({&span, span.start + i});
    for (int back = span.samples; back > 0; --back) sampled_.push_back(int(places_.size()) - back);
  }
  for (auto& [key, groups] : prefix_groups_) groups.assign(batch_, key.first, key.second);
  list_state_spans();
  for (const auto& operation : operations_) operation();
  return int(sampled_.size());
}

void Program::check(const Rows& rows, int width, bool sampled) const {
  require(width > 0 && rows.width == width && rows.sampled == sampled &&
              rows.capacity >= (sampled ? limits_.spans : limits_.rows),
          "the shapes of an operation's arguments do not agree");
}

void Program::check_constant(const Rows& constant, int rows, int width) {
  require(rows > 0 && width > 0 && constant.capacity == rows && constant.width == width,
          "a constant has the wrong shape");
}

}  // namespace tercet
