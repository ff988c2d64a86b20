// A step's input, as in interface.py, and the checks that keep it inside the program's memory.
#pragma once

#include <array>
#include <climits>
#include <utility>
#include <vector>

#include "kernels.h"

namespace tercet {

using Blocks = std::vector<int>;

struct Span {
  using Saves = std::vector<std::pair<int, Blocks>>;

  int start, length;
  std::vector<Blocks> tables;
  int samples;
  Blocks state;
  Saves saves;
};

struct Batch {
  std::vector<int> token_ids;
  std::vector<Span> spans;
  Rows embeddings;
  std::vector<int> adapters;
  std::vector<std::array<int, 3>> rope_positions;
  std::vector<int> visible_ends;
  int top_logits;
};

constexpr int kMaxPositions = 1 << 30;  // also the window of a layer that has none
constexpr int kMaxGroupSize = 1 << 16;  // in sparse attention

// The bounds that a program's buffers, tables and caches put on a batch.
struct BatchLimits {
  int rows, spans, positions;
  int vocabulary = INT_MAX, blocks = INT_MAX;
  int embedding_width = 0;        // the columns of the input embeddings that are read
  bool needs_embeddings = false;  // whether an id below 0 must come with one
  std::vector<int> windows = {};  // for each cache group, the most tokens that a row reaches
  int state_blocks = 0;

  void check(const Batch& batch) const;

 private:
  void check_tables(const Span& span, int end) const;
  void check_state(const Span& span) const;
};

// A batch's queries in one cache group, sorted by their sequence's first block, so that attention
// can share the reads of a common prefix.
struct PrefixGroups {
  struct Range {
    int first, count;
  };

  std::vector<Token> tokens;
  std::vector<Range> ranges;  // of the tokens that share that block

  void assign(const Batch& batch, int cache_group, bool sampled);
};

}  // namespace tercet
