#include "self_check.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "compress.h"
#include "processor.h"

namespace tercet {
namespace {

// Three tiles of rows, and two slices. The last of each is not full.
constexpr int kRows = 35, kInputs = kSlice + 7;

using Values = std::vector<float>;

// One panel of random weights, so few in their digits that no sum of their products is rounded.
class Panel {
 public:
  Panel(const Kernels& kernels, Format format)
      : kernels_(kernels.formats[int(format)]),
        words_(kPanel * word_count(kInputs, format)),
        scales_(kPanel * scale_count(kInputs, group_of(format)), 1) {
    std::mt19937 random;
    for (uint32_t& word : words_) {
      word = random();
      if (format == Format::bfloat16) word = (word & 0x80f080f0) | 0x40004000;  // from 2 to 7.5
      if (format == Format::fp8) word = (word & 0x8f8f8f8f) | 0x40404040;
    }
    Pool pool(1);
    if (format == Format::fp8) codebooks_ = compress(pool, format, words_.data(), kInputs, kPanel);
    matrix_ = {words_.data(), nullptr, kInputs, kPanel, format, {scales_.data(), ScaleType::float32},
               {}, {}, {}, {}, {}, codebooks_.data()};
  }

  // Of the first `rows` rows, in tasks of this many columns.
  Values product(const Values& x, int rows, int columns) const {
    std::vector<CacheLine> lines;
    const size_t bytes = rows * ceil_div(kInputs, kSlice) * kernels_.slice_bytes;
    const PackedInput packed{with_room(lines, bytes), rows};
    for (int row = 0; row < rows; ++row) kernels_.convert_row(&x[row * kInputs], kInputs, packed, row);
    Values out(rows * kPanel);
    for (int first = 0; first < kPanel; first += columns)
      kernels_.linear(matrix_, first, columns, packed, 0, rows, out.data(), kPanel);
    return out;
  }

  Values plain_product(const Values& x) const {
    Values out(kRows * kPanel), weights(kInputs);
    for (int output = 0; output < kPanel; ++output) {
      kernels_.read_row(matrix_, output, weights.data());
      for (int row = 0; row < kRows; ++row)
        out[row * kPanel + output] =
            std::inner_product(weights.begin(), weights.end(), &x[row * kInputs], 0.f);
    }
    return out;
  }

 private:
  LinearKernels kernels_;
  std::vector<uint32_t> words_, codebooks_;
  Values scales_;
  Matrix matrix_;
};

}  // namespace

bool passes_self_check(const std::string& variant) {
  const Kernels kernels = kernels_of(variant);
  // The first are exact both in bfloat16 and in int8. The others' sums depend on their order.
  Values exact(kRows * kInputs), rounded(exact);
  std::mt19937 random;
  for (int i = 0; i < kRows * kInputs; ++i) {
    exact[i] = i % kInputs % kGroup == 0 ? 127 : int(random() % 255) - 127;
    rounded[i] = exact[i] / (1 + random() % 9999);
  }
  for (Format format : {Format::bfloat16, Format::fp8, Format::int8, Format::int6}) {
    const Panel panel(kernels, format);
    const Values expected = panel.plain_product(exact), whole = panel.product(rounded, kRows, kPanel);
    for (int columns : {kPanel, kStrip}) {
      const Values alone = panel.product(rounded, 1, columns);
      if (panel.product(exact, kRows, columns) != expected ||
          !std::equal(alone.begin(), alone.end(), whole.begin()))
        return false;
    }
  }
  return true;
}

}  // namespace tercet
