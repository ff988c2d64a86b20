// Samples a token from each row of logits, without sorting the vocabulary.
#pragma once

#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "processor.h"

namespace tercet {

// These mirror `SamplingRow` and `Sample` in interface.py.
struct SamplingRow {
  uint64_t seed;
  float temperature;
  int top_k;
  float top_p, min_p;
  float repetition_penalty, presence_penalty, frequency_penalty;
  std::vector<int> prompt, output;
  std::vector<std::pair<int, float>> bias;
  std::vector<uint32_t> mask;  // empty for none
  std::optional<int> logprobs;
};

using TopLogprobs = std::vector<std::pair<int, float>>;
using Sample = std::tuple<int, std::optional<float>, TopLogprobs>;

// `logits` is [rows, vocabulary]. A row with a non-finite logit, or all masked, gets no sample.
std::vector<std::optional<Sample>> sample(Processor& processor, const float* logits, int vocabulary,
                                          const std::vector<SamplingRow>& rows);

}  // namespace tercet
