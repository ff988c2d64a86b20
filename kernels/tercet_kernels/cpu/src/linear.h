// One task of a linear layer: up to kLinearRows rows times one panel or strip, in any format.
//
// A class of `Weights` has the `Input` that it takes for one row's slice, and its functions:
// `convert` makes that, `add_matmul` multiplies by a slice, and `read` gives one output's weights.
#pragma once

#include "compressed.h"
#include "wide_integers.h"

namespace tercet {
namespace {

template <class Weights>
void convert_row(const float* x, int width, const PackedInput& out, int row) {
  auto* slice = static_cast<typename Weights::Input*>(out.slices) + row;
  const float bound = Weights::outlier_bound(x, width);
  for (; width >= kSlice; x += kSlice, width -= kSlice, slice += out.rows)
    Weights::convert(x, bound, *slice);
  if (width == 0) return;
  float rest[kSlice] = {};
  memcpy(rest, x, width * sizeof(float));
  Weights::convert(rest, bound, *slice);
}

// A slice of the panel stays in L1 while every tile of rows uses it. Each tile prefetches its share
// of the next slice, so that memory reads overlap with the arithmetic.
template <class Weights>
void linear(const Matrix& matrix, int first, int columns, const PackedInput& x, int first_row,
            int rows, float* out, int out_stride) {
  alignas(64) float sums[kLinearRows][kPanel];
  memset(sums, 0, rows * sizeof sums[0]);
  const auto* left = static_cast<const typename Weights::Input*>(x.slices) + first_row;
  const int share = ceil_div(rows, ceil_div(matrix.inputs, kSlice));
  for (int input = 0, row = 0; input < matrix.inputs; input += kSlice, left += x.rows) {
    // The output's rows lie far apart, and each store would wait for its cache line.
    for (const int end = lesser(row + share, rows); row < end; ++row)
      for (int at = 0; at < columns; at += kStrip)
        prefetch_line(out + size_t(row) * out_stride + first + at);
    Weights::add_matmul(rows, left, WeightSlice(matrix, first, columns, input), sums);
  }

  for (int row = 0; row < rows; ++row) {
    for_vectors(lesser(columns, matrix.outputs - first), [&](int i, int n) {
      Floats sum = load(sums[row] + i);
      if (matrix.bias) sum += load(matrix.bias + first + i, n);
      store(out + size_t(row) * out_stride + first + i, sum, n);
    });
  }
}

template <class Weights>
void read_row(const Matrix& matrix, int output, float* out) {
  for (int input = 0; input < matrix.inputs; input += kSlice)
    Weights::read(WeightSlice(matrix, output / kStrip * kStrip, kStrip, input), output % kStrip,
                  out + input);
}

template <class Weights>
constexpr LinearKernels kLinear = {sizeof(typename Weights::Input), Weights::kInputBits,
                                   convert_row<Weights>, linear<Weights>, read_row<Weights>};

template <Format F>
constexpr LinearKernels integer_kernels() {
  if constexpr (Codes<F>::kCenter == 128 && !kWideDots) return kLinear<WideIntegerWeights<F>>;
  else return kLinear<IntegerWeights<F>>;
}

template <Format F>
constexpr LinearKernels kIntegers = integer_kernels<F>();

}  // namespace
}  // namespace tercet
