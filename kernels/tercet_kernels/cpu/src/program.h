// A recorded forward pass: a list of operations over fixed buffers, replayed for each batch.
#pragma once

#include <climits>
#include <functional>
#include <memory>
#include <vector>

#include "routes.h"

namespace tercet {

struct Rows {
  float* data;  // [capacity, width]
  int capacity, width;
  bool sampled;  // whether it holds only the rows that sample

  float* operator[](int row) const { return data + size_t(row) * width; }
};

struct Span {
  int start, length;
  std::vector<int> blocks;
  int samples;
};

struct Batch {
  std::vector<int> token_ids;
  std::vector<Span> spans;
  Rows embeddings;
  std::vector<int> adapters;
};

// The operations are those of `Operations` in interface.py.
class Program {
 public:
  Program(Processor& processor, int max_rows, int max_spans);

  void embed(Matrix table, Rows out);
  void linear(Rows x, Matrix matrix, Rows out);
  void columns(Rows x, std::vector<int> order, Rows out);
  void host_call(Rows x, std::function<void(int rows)> call);
  void experts(Rows x, Rows scores, Stack gate_up, Stack down, int top_k, bool normalize, Rows out);
  void adapters(Rows out);
  void add_adapted(Rows y, Rows x, Rows adapters, Stack down, Stack up, Rows out);
  void head_norm(Rows x, Rows weights, float eps, Rows out);
  void rms_norm(Rows x, Rows weight, float eps, Rows out);
  void add_rms_norm(Rows x, Rows residual, Rows weight, float eps, Rows out, Rows total);
  void gated_silu(Rows gate_up, Rows out);
  void rope_and_store(Rows qkv, Rows rotations, Cache cache, Rows out);
  void attention(Rows queries, Cache cache, float scale, int window, Rows out);
  void sampled_rows(Rows x, Rows out);

  // Returns the number of rows that sample.
  int run(Batch batch);

 private:
  struct Range {
    int first, count;
  };
  // Consecutive row-wise operations, fused: a thread takes each row through all of them.
  struct FusedRowOps {
    Rows rows;
    std::vector<std::function<void(int)>> row_ops;
  };

  void check(const Batch& batch) const;
  void check(const Rows& rows, int width, bool sampled) const;
  void group_by_prefix();
  int count(const Rows& rows) const;
  void record(std::function<void()> operation);
  void record_by_row(const Rows& rows, std::function<void(int)> row_op);

  const Kernels& kernels_;
  Pool& pool_;
  const int max_rows_, max_spans_;
  std::vector<std::function<void()>> operations_;
  std::shared_ptr<FusedRowOps> open_fusion_;  // set while the last recorded operation is row-wise
  std::vector<CacheLine> packed_;             // the PackedInput of the running matmul
  GroupedMatmul grouped_;
  std::vector<float> expert_weights_;  // the routing weights, [rows, top_k]

  // The bounds that the recorded tables and caches put on a batch.
  int vocabulary_ = INT_MAX, positions_ = INT_MAX, blocks_ = INT_MAX, adapters_ = INT_MAX,
      hidden_ = 0;

  Batch batch_;
  std::vector<Token> tokens_;         // in batch order
  std::vector<Token> by_prefix_;      // sorted by their sequence's first KV block
  std::vector<Range> prefix_groups_;  // the ranges of by_prefix_ that share that block
  std::vector<int> sampled_;          // the rows that sample
  std::vector<AttentionTask> attention_tasks_;
};

}  // namespace tercet
