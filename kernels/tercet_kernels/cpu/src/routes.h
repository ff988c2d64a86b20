// Products in which each row picks its own matrices out of a stack: experts, and adapters.
#pragma once

#include <functional>
#include <vector>

#include "processor.h"

namespace tercet {

using Stack = std::vector<Matrix>;

// A pick goes through one matrix of a first stack, and then the same one of a second.
class Routes {
 public:
  explicit Routes(Processor& processor) : kernels_(processor.kernels), pool_(processor.pool) {}

  // Makes room, so that a step allocates nothing.
  void reserve(int picks, const Stack& first, const Stack& second);

  // For each pick, the index of its matrices. A negative one is left out.
  std::vector<int> choices;

  // `input` gives a pick's row. `between` may change the first product in place.
  void run(int picks, const Stack& first, const Stack& second,
           const std::function<const float*(int pick)>& input,
           const std::function<void(float*)>& between);

  const float* result(int pick) const { return &results_[size_t(places_[pick]) * width_]; }

 private:
  // Some of the sorted picks, which all have one matrix.
  struct Tile {
    int matrix, first, count;
  };

  void sort(int picks, int matrices);
  void multiply(const Stack& stack, const std::function<const float*(int place)>& input,
                float* out);

  const Kernels& kernels_;
  Pool& pool_;
  std::vector<int> sorted_, places_;  // the picks in order of matrix, and where each is in that
  std::vector<int> starts_;           // of each matrix's picks
  std::vector<Tile> tiles_;
  std::vector<CacheLine> operands_;
  std::vector<float> middle_, results_;
  int width_ = 0;
};

// The `count` highest scores' indexes, with their softmax over all the scores or only over those.
void choose_experts(const float* scores, int experts, int count, bool normalize, int* chosen,
                    float* weights);

}  // namespace tercet
