// A recorded forward pass: a list of operations over fixed buffers, replayed for each batch.
#pragma once

#include <climits>
#include <functional>
#include <vector>

#include "processor.h"

namespace tercet {

struct Rows {
  float* data;  // [capacity, width]
  int capacity, width;
  bool sampled;  // a row for each span that samples, rather than for each token

  float* operator[](int row) const { return data + size_t(row) * width; }
};

struct Span {
  int start, length;
  std::vector<int> blocks;
  bool samples;
};

struct Batch {
  std::vector<int> token_ids;
  std::vector<Span> spans;
  Rows embeddings;
};

// The operations are those of `Operations` in interface.py.
class Program {
 public:
  Program(Processor& processor, int max_rows, int max_spans);

  void embed(Matrix table, Rows out);
  void linear(Rows x, Matrix matrix, Rows out);
  void rms_norm(Rows x, Rows weight, float eps, Rows out);
  void add_rms_norm(Rows x, Rows residual, Rows weight, float eps, Rows out, Rows total);
  void gated_silu(Rows gate_up, Rows out);
  void rope_and_store(Rows qkv, Rows rotations, Cache cache, Rows out);
  void attention(Rows queries, Cache cache, float scale, Rows out);
  void sampled_rows(Rows x, Rows out);

  // Returns the number of spans that sample.
  int run(Batch batch);

 private:
  struct Place {
    int position, block;
  };
  struct alignas(64) CacheLine {
    char bytes[64];
  };

  void check(const Batch& batch) const;
  void check(const Rows& rows, int width, bool sampled) const;
  int count(const Rows& rows) const;
  template <class Body>
  void for_rows(const Rows& rows, const Body& body);

  const Kernels& kernels_;
  Pool& pool_;
  const int max_rows_, max_spans_;
  std::vector<std::function<void()>> operations_;
  std::vector<CacheLine> operands_;  // the left side of the current product

  // What the recorded tables and caches allow a batch to refer to.
  int vocabulary_ = INT_MAX, positions_ = INT_MAX, blocks_ = INT_MAX, hidden_ = 0;

  Batch batch_;
  std::vector<Place> places_;   // of each row
  std::vector<int> last_rows_;  // of each span that samples
  std::vector<AttentionPiece> attention_pieces_;
};

}  // namespace tercet
