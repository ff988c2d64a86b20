// Divides attention among the threads.
#include <algorithm>

#include "program.h"

namespace tercet {
namespace {

// With fewer tasks than this for each thread, some threads would wait for the others.
constexpr int kTasksPerThread = 4;

bool lacks_tasks(int tasks, int threads) {
  return threads > 1 && tasks < kTasksPerThread * threads;
}

// The most queries in a task. `gqa_group` of them are one token's, on one KV head.
int attention_task_size(int queries, int gqa_group, int threads) {
  // Whole tiles, but few enough that every thread gets several tasks.
  const int ideal = queries / (kTasksPerThread * threads) / kTileRows * kTileRows;
  const int size = std::clamp(ideal, kTileRows, kAttentionRows);
  const int threads_per_group = ceil_div(threads, std::max(1, queries / gqa_group));
  if (size == kAttentionRows || (size >= gqa_group && threads_per_group == 1)) return size;
  // Each task reads all of its keys, so a decode is cut only as much as keeps all threads busy.
  const int share = ceil_div(gqa_group, threads_per_group);
  return ceil_div(share, ceil_div(share, kAttentionRows));
}

// The partitions that hold the keys which any of these tokens sees.
PrefixGroups::Range partitions_of(const Attention& op, const Token* first, const Token* last) {
  int begin = INT_MAX, end = 0;
  for (const Token* token = first; token <= last; ++token) {
    begin = std::min(begin, std::max(0, token->position + 1 - op.window));
    end = std::max(end, op.bidirectional ? token->visible_end : token->position + 1);
  }
  return {begin / kPartition, ceil_div(end, kPartition) - begin / kPartition};
}

}  // namespace

void Program::attention(Rows queries, Cache cache, float scale, int window, Rows sinks,
                        bool bidirectional, Rows groups, int group_size, Rows out) {
  require(cache.kind != CacheKind::index, "the cache is of the wrong kind");
  require(0 < window && window <= kMaxPositions, "the window is out of range");
  require(0 < group_size && group_size <= kMaxGroupSize, "the group size is out of range");
  const int gqa_group = queries.width / (cache.kv_heads * cache.head_dim),
            heads = gqa_group * cache.kv_heads;
  check(queries, heads * cache.head_dim, queries.sampled);
  check(out, heads * cache.value_dim, queries.sampled);
  if (sinks.data) check_constant(sinks, 1, heads);
  if (groups.data) check(groups, groups.width, queries.sampled);
  use(cache, window);
  const PrefixGroups* prefixes = &prefix_groups_[{cache.group, queries.sampled}];
  const Attention op{queries, out,        cache,         heads,  scale,
                     window,  sinks.data, bidirectional, groups, group_size};
  record([=] {
    list_attention_tasks(op, *prefixes);
    if (lacks_tasks(int(attention_tasks_.size()), pool_.threads())) return attend_by_partition(op);
    pool_.for_each(int(attention_tasks_.size()), [&](int task, int thread) {
      kernels_.attention(op, attention_tasks_[task], scratch(thread));
    });
  });
}

void Program::list_attention_tasks(const Attention& op, const PrefixGroups& prefixes) {
  attention_tasks_.clear();
  if (prefixes.tokens.empty()) return;
  const int gqa_group = op.heads / op.cache.kv_heads;
  // It is better to split the keys than the queries, as each key is then read once.
  const Token* token = &prefixes.tokens.back();
  const int threads = ceil_div(pool_.threads(), partitions_of(op, token, token).count);
  const int size = attention_task_size(count(op.queries) * op.heads, gqa_group, threads);
  // KV head first, so that each thread's range of tasks has a similar share of every sequence.
  for (int kv_head = 0; kv_head < op.cache.kv_heads; ++kv_head) {
    for (const auto& range : prefixes.ranges) {
      for (int first = 0, all = range.count * gqa_group; first < all; first += size)
        attention_tasks_.push_back(
            {&prefixes.tokens[range.first], kv_head, first, std::min(size, all - first)});
    }
  }
  for (size_t i = 1; i < attention_tasks_.size(); ++i)
    attention_tasks_[i - 1].next = &attention_tasks_[i];
}

// Flash-decoding: a few partitions of a task's keys are a task of their own.
void Program::attend_by_partition(const Attention& op) {
  const int gqa_group = op.heads / op.cache.kv_heads, floats = partial_floats(op.cache.value_dim);
  size_t rows = 0;
  int all = 0;
  partition_tasks_.clear();
  for (AttentionTask& task : attention_tasks_) {
    const Token* last = task.tokens + (task.first + task.count - 1) / gqa_group;
    const auto [first, count] = partitions_of(op, task.tokens + task.first / gqa_group, last);
    task.first_partition = first, task.partitions = count;
    rows += size_t(count) * task.count, all += count;
  }
  // Each task prepares its queries anew, so a long context takes several partitions at a time.
  const int size = std::clamp(all / (4 * kTasksPerThread * pool_.threads()), 1, 8);
  auto* partials = static_cast<float*>(with_room(packed_, rows * floats * sizeof(float)));
  for (AttentionTask& task : attention_tasks_) {
    for (int first = 0; first < task.partitions; first += size)
      partition_tasks_.emplace_back(int(&task - attention_tasks_.data()), first);
    task.partials = partials;
    partials += size_t(task.partitions) * task.count * floats;
  }
  pool_.for_each(int(partition_tasks_.size()), [&](int index, int thread) {
    const auto [number, first] = partition_tasks_[index];
    const AttentionTask& task = attention_tasks_[number];
    if (task.partitions == 1) return kernels_.attention(op, task, scratch(thread));
    const int end = std::min(first + size, task.partitions);
    kernels_.attend_partitions(op, task, first, end, scratch(thread));
  });
  if (all == int(attention_tasks_.size())) return;
  pool_.for_each(int(attention_tasks_.size()), [&](int number, int) {
    const AttentionTask& task = attention_tasks_[number];
    if (task.partitions > 1) kernels_.merge_partitions(op, task);
  });
}

void Program::span_attention(Rows queries, Rows keys, Rows values, int head_dim, float scale,
                             bool causal, int window, bool in_float32, Rows out) {
  require(0 < head_dim && head_dim <= kMaxHeadDim, "the heads are too wide");
  require(0 < window && window <= kMaxPositions, "the window is out of range");
  const int kv_heads = std::max(1, keys.width / head_dim);
  const int gqa_group = queries.width / head_dim / kv_heads, heads = gqa_group * kv_heads;
  for (const Rows& rows : {queries, out}) check(rows, heads * head_dim, false);
  for (const Rows& rows : {keys, values}) check(rows, kv_heads * head_dim, false);
  const SpanAttention op{queries,  keys,     values, out,    heads,
                         kv_heads, head_dim, scale,  causal, window};
  const SpanAttentionKernels kernel =
      in_float32 ? kernels_.span_attention_float32 : kernels_.span_attention_bfloat16;
  record([=] {
    const size_t words = kernel.packed_words(head_dim);
    size_t padded_rows = 0;
    for (const Span& span : batch_.spans) padded_rows += padded(span.length);
    auto* packed = static_cast<uint32_t*>(with_room(packed_, 4 * words * padded_rows * kv_heads));
    std::vector<SpanTask> tiles, tasks;
    for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
      int row = 0;
      for (const Span& span : batch_.spans) {
        auto cut = [&](std::vector<SpanTask>& list, int head, int size) {
          for (int first = 0; first < span.length; first += size)
            list.push_back(
                {row, span.length, head, first, std::min(size, span.length - first), packed});
        };
        cut(tiles, kv_head, kKvTile);
        for (int i = 0; i < gqa_group; ++i) cut(tasks, kv_head * gqa_group + i, kAttentionRows);
        row += span.length;
        packed += words * padded(span.length);
      }
    }
    pool_.for_each(int(tiles.size()), [&](int tile, int) { kernel.pack(op, tiles[tile]); });
    pool_.for_each(int(tasks.size()),
                   [&](int task, int thread) { kernel.attend(op, tasks[task], scratch(thread)); });
  });
}

}  // namespace tercet
