// A recorded forward pass: a list of operations over fixed buffers, replayed for each batch.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "batch.h"
#include "router.h"
#include "routes.h"

namespace tercet {

// The operations are those of `Operations` in interface.py. An input may be a range of a buffer's
// columns, and an output never shares memory with an input.
class Program {
 public:
  Program(Processor& processor, int max_rows, int max_spans, int max_positions);

  // program_inputs.cpp. A `first_token` or an `image_token` below 0 stands for none.
  void embed(Matrix table, float scale, int first_token, int image_token, Rows out);
  void input_features(int first, Rows out);
  void token_column(int image_token, Rows out);
  void by_position(Rows values, Rows out);
  void rotations(Rows frequencies, Rows magnitudes, std::vector<int> axes, Rows out);
  void adapters(Rows out);

  // program_rows.cpp
  void sampled_rows(Rows x, Rows out);
  void concat(std::vector<Rows> parts, int heads, Rows out);
  void columns(Rows x, std::vector<int> order, Rows out);
  void host_call(Rows x, std::function<void(int rows)> call);
  void add(Rows x, Rows y, Rows out);
  void scale(Rows x, float factor, Rows out);
  void multiply(Rows x, Rows y, Rows out);
  void head_sums(Rows x, Rows out);
  void activate(Rows x, Function function, Rows out);
  void gated(Rows gate_up, Activation activation, Rows out);
  void rms_norm(Rows x, Rows weight, float eps, Rows out);
  void layer_norm(Rows x, Rows weight, Rows bias, float eps, Rows out);
  void head_norm(Rows x, Rows weights, float eps, Rows out);
  void rope(Rows x, Rows rotations, Rows out);

  // program_products.cpp
  void linear(Rows x, Matrix matrix, Rows out);
  void screened_linear(Rows x, Matrix head, Matrix copy, Matrix errors, Rows out);
  void head_linear(Rows x, Stack matrices, Rows out);
  void experts(Rows x, Rows logits, Stack gate_up, Stack down, Routing routing,
               Activation activation, Rows weights, Rows out);
  void add_adapted(Rows y, Rows x, Rows adapters, Stack down, Stack up, Rows out);

  // program_attention.cpp
  void attention(Rows queries, Cache cache, float scale, int window, Rows sinks, bool bidirectional,
                 Rows groups, int group_size, Rows out);
  void span_attention(Rows queries, Rows keys, Rows values, int head_dim, float scale, bool causal,
                      int window, bool in_float32, Rows out);

  // program_mixing.cpp
  void rope_and_store(Rows qkv, Rows rotations, Cache cache, Rows out);
  void store(Rows keys, Cache cache);
  void top_groups(Rows queries, Cache cache, Rows out);
  void causal_conv(Rows x, Rows weights, State state, Rows bias, int dilation, Rows out);
  void gated_delta_rule(Rows queries, Rows keys, Rows values, Rows ba, Rows decay, State state,
                        int key_heads, Rows prepared, Rows out);
  void selective_scan(Rows c, Rows b, Rows x, Rows dt, Rows constants, State state, int groups,
                      Rows prepared, Rows out);

  // Returns the number of rows that sample.
  int run(Batch batch);

 private:
  // Consecutive row-wise operations, fused: a thread takes each row through all of them. So such an
  // operation may touch only its own row of a buffer, or a buffer that none of them writes.
  struct FusedRowOps {
    Rows rows;
    std::vector<std::function<void(int)>> row_ops;
  };
  struct RowPlace {
    const Span* span;
    int position;

    int block(const Cache& cache) const { return span->tables[cache.group][position / kBlockSize]; }
  };

  void check(const Rows& rows, int width, bool sampled) const;
  static void check_constant(const Rows& constant, int rows, int width);
  int count(const Rows& rows) const { return int(rows.sampled ? sampled_.size() : places_.size()); }
  DeltaRule checked_rule(Rows queries, Rows keys, Rows values, State state, int key_heads,
                         int heads, Rows prepared, Rows out);
  void record_rule(const DeltaRule& op);
  void record(std::function<void()> operation);
  void record_by_row(const Rows& rows, std::function<void(int)> row_op);
  void use(const Cache& cache, int window);
  void use(const State& state, size_t size);
  void list_state_spans();
  void list_attention_tasks(const Attention& op, const PrefixGroups& prefixes);
  void attend_by_partition(const Attention& op);
  void* scratch(int thread) { return &scratch_[thread * (kScratchBytes / sizeof(CacheLine))]; }

  const Kernels& kernels_;
  Pool& pool_;
  BatchLimits limits_;
  std::vector<std::function<void()>> operations_;
  std::shared_ptr<FusedRowOps> open_fusion_;  // set while the last recorded operation is row-wise
  std::vector<CacheLine> &scratch_, &packed_;  // the processor's
  GroupedMatmul grouped_;

  Batch batch_;
  std::vector<RowPlace> places_;
  std::vector<int> sampled_;                                    // the rows that sample
  std::map<std::pair<int, bool>, PrefixGroups> prefix_groups_;  // by cache group and `sampled`
  std::vector<AttentionTask> attention_tasks_;
  std::vector<std::pair<int, int>> partition_tasks_;  // an attention task, and its first partition
  std::vector<float> group_scores_;
  std::vector<StateSpan> state_spans_;
  std::vector<StateSave> state_saves_;
};

}  // namespace tercet
