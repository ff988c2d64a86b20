#include "batch.h"

#include <algorithm>

#include "processor.h"

namespace tercet {

void BatchLimits::check(const Batch& batch) const {
  const size_t tokens = batch.token_ids.size();
  require(tokens <= size_t(rows) && batch.spans.size() <= size_t(spans),
          "the batch is larger than the one that was recorded");
  const int embeddings = batch.embeddings.capacity;
  require(embeddings == 0 || batch.embeddings.width >= embedding_width,
          "the input embeddings have the wrong width");
  const int lowest_id = embeddings > 0 || needs_embeddings ? -embeddings : INT_MIN;
  for (int id : batch.token_ids)
    require(lowest_id <= id && id < vocabulary, "a token id is out of range");
  auto covers = [&](const auto& values) { return values.empty() || values.size() == tokens; };
  require(covers(batch.adapters), "the adapters do not cover the tokens");
  require(covers(batch.rope_positions), "the RoPE positions do not cover the tokens");
  require(covers(batch.visible_ends), "the visible ends do not cover the tokens");

  size_t row = 0, samples = 0;
  for (const Span& span : batch.spans) {
    require(span.start >= 0 && span.length > 0 && span.length <= positions - span.start,
            "a span's positions are out of range");
    require(span.length <= int(tokens - row), "the spans do not cover the tokens");
    require(0 <= span.samples && span.samples <= span.length, "a span samples rows that it lacks");
    int end = span.start + span.length;
    for (int i = 0; i < span.length && !batch.visible_ends.empty(); ++i) {
      require(span.start + i < batch.visible_ends[row + i], "a visible end is before its row");
      end = std::max(end, batch.visible_ends[row + i]);
    }
    check_tables(span, end);
    check_state(span);
    row += span.length;
    samples += span.samples;
  }
  require(samples <= size_t(spans), "more rows sample than were recorded");
  require(row == tokens, "the spans do not cover the tokens");
}

void BatchLimits::check_tables(const Span& span, int end) const {
  require(span.tables.size() >= windows.size(), "a span lacks a block table");
  for (size_t group = 0; group < windows.size(); ++group) {
    if (windows[group] == 0) continue;
    const Blocks& table = span.tables[group];
    require(size_t(end) <= table.size() * kBlockSize, "a span has outgrown its block table");
    const size_t first_read = std::max(0, span.start + 1 - windows[group]) / kBlockSize;
    for (size_t i = 0; i < table.size(); ++i)
      require((i < first_read ? -1 : 0) <= table[i] && table[i] < blocks,
              "a block is out of range");
  }
}

void BatchLimits::check_state(const Span& span) const {
  if (state_blocks == 0) return;
  auto check_blocks = [&](const Blocks& state) {
    require(state.size() == size_t(state_blocks), "a state has the wrong number of blocks");
    for (int block : state) require(0 <= block && block < blocks, "a block is out of range");
  };
  if (!span.state.empty()) check_blocks(span.state);
  int earliest = 1;
  for (const auto& [done, state] : span.saves) {
    require(earliest <= done && done <= span.length, "a span's saves are out of range or order");
    check_blocks(state);
    earliest = done;
  }
}

void PrefixGroups::assign(const Batch& batch, int cache_group, bool sampled) {
  struct Entry {
    int block;
    const Span* span;
    int batch_row, query_row;
  };
  std::vector<Entry> entries;
  int batch_row = 0, query_row = 0;
  for (const Span& span : batch.spans) {
    const Blocks& table = span.tables[cache_group];
    const int block = *std::find_if(table.begin(), table.end(), [](int b) { return b >= 0; });
    const int count = sampled ? span.samples : span.length;
    if (count > 0) entries.push_back({block, &span, batch_row, query_row});
    batch_row += span.length;
    query_row += count;
  }
  std::stable_sort(entries.begin(), entries.end(),
                   [](const Entry& a, const Entry& b) { return a.block < b.block; });

  tokens.clear();
  ranges.clear();
  int previous_block = -1;
  for (const Entry& entry : entries) {
    if (entry.block != previous_block) ranges.push_back({int(tokens.size()), 0});
    previous_block = entry.block;
    const Span& span = *entry.span;
    const int skipped = sampled ? span.length - span.samples : 0;
    for (int i = skipped; i < span.length; ++i) {
      const int position = span.start + i;
      const int end =
          batch.visible_ends.empty() ? position + 1 : batch.visible_ends[entry.batch_row + i];
      tokens.push_back(
          {entry.query_row + i - skipped, position, end, span.tables[cache_group].data()});
    }
    ranges.back().count += span.length - skipped;
  }
}

}  // namespace tercet
