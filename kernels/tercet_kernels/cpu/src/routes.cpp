#include "routes.h"

#include <algorithm>
#include <numeric>

namespace tercet {
namespace {

template <class T>
void grow(std::vector<T>& values, size_t size) {
  values.resize(std::max(values.size(), size));
}

}  // namespace

void check_stack(const Stack& stack) {
  require(!stack.empty(), "a stack is empty");
  // Compression depends on the values, and does not change what a product takes.
  auto format_of = [](const Matrix& matrix) {
    return matrix.format == Format::compressed ? Format::bfloat16 : matrix.format;
  };
  for (const Matrix& matrix : stack)
    require(matrix.inputs == stack[0].inputs && matrix.outputs == stack[0].outputs &&
                format_of(matrix) == format_of(stack[0]),
            "the matrices of a stack differ");
}

void GroupedMatmul::reserve(int routes, const Stack& first, const Stack& second) {
  require(first.size() == second.size(), "the stacks differ in size");
  for (const Stack* stack : {&first, &second}) {
    check_stack(*stack);
    grow(packed_, packed_input_lines(kernels_, stack->front(), routes));
  }
  for (auto* per_route : {&choices, &sorted_, &sorted_index_}) grow(*per_route, routes);
  grow(intermediate_, size_t(routes) * first[0].outputs);
  grow(results_, size_t(routes) * second[0].outputs);
}

void GroupedMatmul::run(int routes, const Stack& first, const Stack& second,
                        const std::function<const float*(int)>& input,
                        const std::function<void(float*)>& activation) {
  sort(routes, int(first.size()));
  width_ = second[0].outputs;
  matmul(first, [&](int index) { return input(sorted_[index]); }, intermediate_.data());
  auto activated = [&](int index) {
    float* row = &intermediate_[size_t(index) * first[0].outputs];
    activation(row);
    return row;
  };
  matmul(second, activated, results_.data());
}

void GroupedMatmul::sort(int routes, int matrices) {
  // A counting sort. Counts are offset by 2, so that starts_[m] ends as matrix m's first index.
  starts_.assign(matrices + 2, 0);
  for (int route = 0; route < routes; ++route)
    if (choices[route] >= 0) ++starts_[choices[route] + 2];
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  for (int route = 0; route < routes; ++route)
    if (choices[route] >= 0) sorted_[sorted_index_[route] = starts_[choices[route] + 1]++] = route;
  tiles_.clear();
  for (int matrix = 0; matrix < matrices; ++matrix)
    for (int first = starts_[matrix]; first < starts_[matrix + 1]; first += kLinearRows)
      tiles_.push_back({matrix, first, std::min(kLinearRows, starts_[matrix + 1] - first)});
}

void GroupedMatmul::matmul(const Stack& stack, const std::function<const float*(int)>& input,
                           float* out) {
  const int inputs = stack[0].inputs, outputs = stack[0].outputs,
            panels = ceil_div(outputs, kPanel);
  const LinearKernels format = linear_kernels(kernels_, stack[0]);
  auto packed_input = [&](const Tile& tile) {
    const size_t offset = size_t(tile.first) * ceil_div(inputs, kSlice) * format.slice_bytes;
    return PackedInput{reinterpret_cast<char*>(packed_.data()) + offset, tile.count};
  };
  pool_.for_each(int(tiles_.size()), [&](int task, int) {
    const Tile& tile = tiles_[task];
    for (int row = 0; row < tile.count; ++row)
      format.convert_row(input(tile.first + row), inputs, packed_input(tile), row);
  });
  const int columns = task_columns(int(tiles_.size()) * panels, pool_.threads());
  const int parts = ceil_div(outputs, columns);
  pool_.for_each(int(tiles_.size()) * parts, [&](int task, int) {
    const Tile& tile = tiles_[task / parts];
    const Matrix& matrix = stack[tile.matrix];
    linear_kernels(kernels_, matrix)
        .linear(matrix, task % parts * columns, columns, packed_input(tile), 0, tile.count,
                out + size_t(tile.first) * outputs, outputs);
  });
}

}  // namespace tercet
