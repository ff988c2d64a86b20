// Picks a token from each row of logits, with no sort of the vocabulary.
#pragma once

#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "processor.h"

namespace tercet {

// These mirror `Draw` and `Sample` in interface.py.
struct Draw {
  double uniform;
  float temperature;
  int top_k;
  float top_p, min_p;
  float repetition_penalty, presence_penalty, frequency_penalty;
  std::vector<int> prompt, output;
  std::vector<std::pair<int, float>> bias;
  std::vector<uint32_t> mask;  // empty for none
  std::optional<int> logprobs;
};

using Likeliest = std::vector<std::pair<int, float>>;
using Sample = std::tuple<int, std::optional<float>, Likeliest>;

// `logits` is [draws, vocabulary]. A row that is not finite gets no sample.
std::vector<std::optional<Sample>> sample(Processor& processor, const float* logits, int vocabulary,
                                          const std::vector<Draw>& draws);

}  // namespace tercet
