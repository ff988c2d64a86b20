// The operations that mix tokens, through a cache or a recurrent state.
#include <algorithm>
#include <cmath>

#include "program.h"

namespace tercet {
namespace {

constexpr int kIndexerRows = 12;  // in a task

// The indexes of the `count` best of more scores, in rising order. Ties go to the earlier one.
void choose_groups(float* scores, int groups, int count, float* spare, float* chosen) {
  // A NaN is chosen, as in PyTorch's sort.
  std::replace_if(scores, scores + groups, [](float score) { return std::isnan(score); }, INFINITY);
  std::copy_n(scores, groups, spare);
  std::nth_element(spare, spare + count - 1, spare + groups, std::greater<float>());
  const float lowest = spare[count - 1];
  auto ties = std::count(spare, spare + count, lowest);
  for (int group = 0; group < groups; ++group)
    if (scores[group] > lowest || (scores[group] == lowest && ties-- > 0)) *chosen++ = float(group);
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

}  // namespace

void Program::use(const Cache& cache, int window) {
  limits_.blocks = std::min(limits_.blocks, cache.blocks);
  limits_.windows.resize(std::max(limits_.windows.size(), size_t(cache.group) + 1));
  limits_.windows[cache.group] = std::max(limits_.windows[cache.group], window);
}

void Program::use(const State& state, size_t size) {
  require(state.size == size, "the state's size does not fit the operation");
  require(limits_.state_blocks == 0 || limits_.state_blocks == state.state_blocks,
          "the states are of different layouts");
  limits_.blocks = std::min(limits_.blocks, state.blocks);
  limits_.state_blocks = state.state_blocks;
}

void Program::list_state_spans() {
  state_saves_.clear();
  state_spans_.clear();
  if (limits_.state_blocks > 0)  // or else they were not checked
    for (const Span& span : batch_.spans)
      for (const auto& [done, blocks] : span.saves) state_saves_.push_back({done, blocks.data()});
  const StateSave* saves = state_saves_.data();
  int row = 0;
  for (const Span& span : batch_.spans) {
    const int save_count = limits_.state_blocks > 0 ? int(span.saves.size()) : 0;
    const int* blocks = span.state.empty() ? nullptr : span.state.data();
    state_spans_.push_back({row, span.length, blocks, saves, save_count});
    row += span.length;
    saves += save_count;
  }
}

void Program::rope_and_store(Rows qkv, Rows rotations, Cache cache, Rows out) {
  require(cache.kind == CacheKind::kv, "the cache is of the wrong kind");
  const int heads = out.width / cache.head_dim;
  check(qkv, (heads + 2 * cache.kv_heads) * cache.head_dim, false);
  check(rotations, cache.head_dim, false);
  check(out, heads * cache.head_dim, false);
  use(cache, 1);
  record_by_row(qkv, [=](int row) {
    kernels_.rope_and_store(qkv[row], rotations[row], heads, cache, places_[row].block(cache),
                            places_[row].position % kBlockSize, out[row]);
  });
}

void Program::store(Rows keys, Cache cache) {
  require(cache.kind != CacheKind::kv, "the cache is of the wrong kind");
  check(keys, cache.head_dim, false);
  use(cache, 1);
  record_by_row(keys, [=](int row) {
    if (const int position = places_[row].position; (position + 1) % cache.group_size == 0)
      kernels_.store_key(keys[row], cache, places_[row].block(cache), position % kBlockSize);
  });
}

void Program::top_groups(Rows queries, Cache cache, Rows out) {
  require(cache.kind == CacheKind::index, "the cache is of the wrong kind");
  check(queries, queries.width / cache.head_dim * cache.head_dim, queries.sampled);
  check(out, out.width, queries.sampled);
  use(cache, kMaxPositions);
  // The groups' numbers are kept as floats, which are exact up to here.
  limits_.positions = std::min(limits_.positions, 1 << 24);
  const PrefixGroups* prefixes = &prefix_groups_[{cache.group, queries.sampled}];
  record([=] {
    const std::vector<Token>& tokens = prefixes->tokens;
    auto groups_of = [&](const Token& token) { return (token.position + 1) / cache.group_size; };
    std::vector<PrefixGroups::Range> tasks;  // each within one span
    int stride = 0;
    for (int i = 0; i < int(tokens.size()); ++i) {
      if (i == 0 || tokens[i].blocks != tokens[i - 1].blocks || tasks.back().count == kIndexerRows)
        tasks.push_back({i, 0});
      ++tasks.back().count;
      stride = std::max(stride, groups_of(tokens[i]));
    }
    const size_t thread_floats = size_t(kIndexerRows + 1) * stride;
    group_scores_.resize(std::max(group_scores_.size(), pool_.threads() * thread_floats));

    pool_.for_each(int(tasks.size()), [&](int task, int thread) {
      const Token *first = &tokens[tasks[task].first], *end = first + tasks[task].count;
      // While all groups are chosen, they need no scores. Those not yet complete change nothing.
      for (; first < end && groups_of(*first) <= out.width; ++first)
        for (int group = 0; group < out.width; ++group) out[first->row][group] = float(group);
      if (first == end) return;
      float *spare = &group_scores_[thread * thread_floats], *scores = spare + stride;
      kernels_.score_groups(queries, cache, first, int(end - first), scores, stride,
                            scratch(thread));
      for (; first < end; ++first, scores += stride)
        choose_groups(scores, groups_of(*first), out.width, spare, out[first->row]);
    });
  });
}

void Program::causal_conv(Rows x, Rows weights, State state, Rows bias, int dilation, Rows out) {
  for (const Rows& rows : {x, out}) check(rows, x.width, false);
  check_constant(weights, weights.capacity, x.width);
  if (bias.data) check_constant(bias, 1, x.width);
  const size_t history = size_t(weights.capacity - 1) * dilation;
  require(weights.capacity <= kMaxTaps && dilation > 0 &&
              history <= kScratchBytes / sizeof(float) / kConvolutionColumns,
          "the convolution reaches too far back");
  use(state, history * x.width);
  const Convolution op{x, weights, out, bias.data, state, dilation, int(history)};
  record([=] {
    // Columns first, so that each thread's range of tasks has a similar share of every span.
    const int spans = int(state_spans_.size());
    pool_.for_each(ceil_div(x.width, kConvolutionColumns) * spans, [&](int task, int thread) {
      kernels_.causal_conv(op, state_spans_[task % spans], task / spans * kConvolutionColumns,
                           scratch(thread));
    });
  });
}

// `prepared` is working memory: see DeltaRule.
DeltaRule Program::checked_rule(Rows queries, Rows keys, Rows values, State state, int key_heads,
                                int heads, Rows prepared, Rows out) {
  require(key_heads > 0 && heads % key_heads == 0, "the key heads do not fit the value heads");
  const int key_dim = keys.width / key_heads, value_dim = values.width / heads;
  require(key_dim <= kMaxHeadDim, "the key heads are too wide");
  for (const Rows& rows : {queries, keys}) check(rows, key_heads * key_dim, false);
  for (const Rows& rows : {values, out}) check(rows, heads * value_dim, false);
  check(prepared, 2 * keys.width + 2 * heads, false);
  use(state, size_t(values.width) * key_dim);
  return {prepared, values, out, state, key_heads, heads, key_dim, value_dim, nullptr};
}

void Program::record_rule(const DeltaRule& op) {
  record([=] {
    const int spans = int(state_spans_.size());
    pool_.for_each(op.heads * spans, [&](int task, int thread) {
      kernels_.delta_rule(op, state_spans_[task % spans], task / spans, scratch(thread));
    });
  });
}

void Program::gated_delta_rule(Rows queries, Rows keys, Rows values, Rows ba, Rows decay,
                               State state, int key_heads, Rows prepared, Rows out) {
  const int heads = decay.width;
  check_constant(decay, 2, heads);
  check(ba, 2 * heads, false);
  const DeltaRule op = checked_rule(queries, keys, values, state, key_heads, heads, prepared, out);
  const int key_dim = op.key_dim;
  record_by_row(prepared, [=](int row) {
    auto normalize = [&](const float* x, float factor, float* unit) {
      for (int at = 0; at < keys.width; at += key_dim) {
        const float norm = std::sqrt(kernels_.sum_of_squares(x + at, key_dim) + 1e-6f);
        kernels_.scale(x + at, factor / norm, key_dim, unit + at);
      }
    };
    normalize(queries[row], 1 / std::sqrt(float(key_dim)), prepared[row]);
    normalize(keys[row], 1, prepared[row] + keys.width);
    float* gates = prepared[row] + 2 * keys.width;
    kernels_.activate(ba[row], Function::sigmoid, heads, gates);
    for (int head = 0; head < heads; ++head)
      gates[heads + head] = -decay[0][head] * softplus(ba[row][heads + head] + decay[1][head]);
    kernels_.exponentiate(gates + heads, heads, 0, 1, gates + heads);
  });
  record_rule(op);
}

// It is the delta rule with C for queries, B for keys and the step for beta.
void Program::selective_scan(Rows c, Rows b, Rows x, Rows dt, Rows constants, State state,
                             int groups, Rows prepared, Rows out) {
  const int heads = constants.width;
  check_constant(constants, 3, heads);
  check(dt, heads, false);
  DeltaRule op = checked_rule(c, b, x, state, groups, heads, prepared, out);
  op.skips = constants[2];
  record_by_row(prepared, [=](int row) {
    float* steps = std::copy_n(b[row], b.width, std::copy_n(c[row], c.width, prepared[row]));
    for (int head = 0; head < heads; ++head) {
      steps[head] = softplus(dt[row][head] + constants[1][head]);
      steps[heads + head] = -constants[0][head] * steps[head];
    }
    kernels_.exponentiate(steps + heads, heads, 0, 1, steps + heads);
  });
  record_rule(op);
}

}  // namespace tercet
