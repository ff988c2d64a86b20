// Grouped matmul, in which each row is routed to its own matrices: MoE experts and LoRA adapters.
#pragma once

#include <functional>
#include <vector>

#include "processor.h"

namespace tercet {

using Stack = std::vector<Matrix>;

// Requires matrices of one shape and format.
void check_stack(const Stack& stack);

// A route takes one row through first[i] and then second[i]. In MoE, a row has top_k routes.
class GroupedMatmul {
 public:
  explicit GroupedMatmul(Processor& processor)
      : kernels_(processor.kernels), pool_(processor.pool) {}

  // Checks the stacks, and allocates the large buffers ahead of the first step.
  void reserve(int routes, const Stack& first, const Stack& second);

  // For each route, its index i in the stacks. A route with a negative index is skipped.
  std::vector<int> choices;

  // `input` gives a route's row. `activation` changes the first matmul's output in place.
  void run(int routes, const Stack& first, const Stack& second,
           const std::function<const float*(int route)>& input,
           const std::function<void(float*)>& activation);

  const float* result(int route) const { return &results_[size_t(sorted_index_[route]) * width_]; }

 private:
  // A range of the sorted routes that all use the same matrix.
  struct Tile {
    int matrix, first, count;
  };

  void sort(int routes, int matrices);
  void matmul(const Stack& stack, const std::function<const float*(int index)>& input, float* out);

  const Kernels& kernels_;
  Pool& pool_;
  std::vector<int> sorted_, sorted_index_;  // the routes sorted by matrix, and the inverse mapping
  std::vector<int> starts_;                 // where each matrix's routes begin in sorted_
  std::vector<Tile> tiles_;
  std::vector<CacheLine> packed_;
  std::vector<float> intermediate_, results_;
  int width_ = 0;
};

}  // namespace tercet
