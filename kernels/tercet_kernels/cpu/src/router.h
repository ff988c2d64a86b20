// How a router's logits become a choice of experts. See `Routing` in interface.py.
#pragma once

#include <vector>

#include "kernels.h"

namespace tercet {

struct Routing {
  int top_k;
  bool normalize;
  bool sigmoid;             // or else softmax
  std::vector<float> bias;  // [experts], or empty
  int groups, top_groups;
  std::vector<float> scales;  // [experts], or empty

  void check(int experts) const;
  // Writes top_k experts and their weights. Even NaN logits give valid, distinct experts.
  void choose(const Kernels& kernels, const float* logits, int experts, int* chosen,
              float* weights) const;
};

}  // namespace tercet
