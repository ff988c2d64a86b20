#include "routes.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace tercet {
namespace {

template <class T>
void grow(std::vector<T>& values, size_t size) {
  values.resize(std::max(values.size(), size));
}

}  // namespace

void Routes::reserve(int picks, const Stack& first, const Stack& second) {
  require(!first.empty() && first.size() == second.size(), "the stacks differ in size");
  for (const Stack* stack : {&first, &second}) {
    const Matrix& model = stack->front();
    for (const Matrix& matrix : *stack)
      require(matrix.inputs == model.inputs && matrix.outputs == model.outputs &&
                  matrix.bits == model.bits,
              "the matrices of a stack differ");
    grow(operands_, operand_lines(kernels_, model, picks));
  }
  for (auto* by_pick : {&choices, &sorted_, &places_}) grow(*by_pick, picks);
  grow(middle_, size_t(picks) * first[0].outputs);
  grow(results_, size_t(picks) * second[0].outputs);
}

void Routes::run(int picks, const Stack& first, const Stack& second,
                 const std::function<const float*(int)>& input,
                 const std::function<void(float*)>& between) {
  sort(picks, int(first.size()));
  width_ = second[0].outputs;
  multiply(first, [&](int place) { return input(sorted_[place]); }, middle_.data());
  auto middle = [&](int place) {
    float* row = &middle_[size_t(place) * first[0].outputs];
    between(row);
    return row;
  };
  multiply(second, middle, results_.data());
}

void Routes::sort(int picks, int matrices) {
  // Counted one place on, so that placing the picks leaves each start where it belongs.
  starts_.assign(matrices + 2, 0);
  for (int pick = 0; pick < picks; ++pick)
    if (choices[pick] >= 0) ++starts_[choices[pick] + 2];
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  for (int pick = 0; pick < picks; ++pick)
    if (choices[pick] >= 0) sorted_[places_[pick] = starts_[choices[pick] + 1]++] = pick;
  tiles_.clear();
  for (int matrix = 0; matrix < matrices; ++matrix)
    for (int first = starts_[matrix]; first < starts_[matrix + 1]; first += kLinearRows)
      tiles_.push_back({matrix, first, std::min(kLinearRows, starts_[matrix + 1] - first)});
}

void Routes::multiply(const Stack& stack, const std::function<const float*(int)>& input,
                      float* out) {
  const int inputs = stack[0].inputs, outputs = stack[0].outputs, panels = pieces(outputs, kPanel);
  const LinearKernels format = format_of(kernels_, stack[0]);
  auto operands = [&](const Tile& tile) {
    const size_t offset = size_t(tile.first) * pieces(inputs, kSlice) * format.slice_bytes;
    return Operands{reinterpret_cast<char*>(operands_.data()) + offset, tile.count};
  };
  pool_.for_each(int(tiles_.size()), [&](int index, int) {
    const Tile& tile = tiles_[index];
    for (int row = 0; row < tile.count; ++row)
      format.convert_row(input(tile.first + row), inputs, operands(tile), row);
  });
  pool_.for_each(int(tiles_.size()) * panels, [&](int piece, int) {
    const Tile& tile = tiles_[piece / panels];
    format.linear(stack[tile.matrix], piece % panels, operands(tile), 0, tile.count,
                  out + size_t(tile.first) * outputs);
  });
}

void choose_experts(const float* scores, int experts, int count, bool normalize, int* chosen,
                    float* weights) {
  // Scores that are not numbers must still give experts that exist.
  for (int rank = 0; rank < count; ++rank) {
    int best = -1;
    for (int expert = 0; expert < experts; ++expert)
      if ((best < 0 || scores[expert] > scores[best]) &&
          std::find(chosen, chosen + rank, expert) == chosen + rank)
        best = expert;
    chosen[rank] = best;
  }
  const float peak = scores[chosen[0]];
  float total = 0;
  for (int i = 0; i < (normalize ? count : experts); ++i)
    total += std::exp(scores[normalize ? chosen[i] : i] - peak);
  for (int rank = 0; rank < count; ++rank)
    weights[rank] = std::exp(scores[chosen[rank]] - peak) / total;
}

}  // namespace tercet
