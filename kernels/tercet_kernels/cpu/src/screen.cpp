#include "screen.h"

#include <cmath>
#include <functional>

namespace tercet {
namespace {

float kth_highest(std::vector<float> values, int k) {
  for (float& value : values) value = std::isnan(value) ? INFINITY : value;
  std::nth_element(values.begin(), values.begin() + k - 1, values.end(), std::greater<float>());
  return values[k - 1];
}

// Rounds a group of activations to `levels` on each side of 0, so that the product with the copy
// does not round them again. `rounding` is the relative error that the two products still add.
// Returns what to multiply `errors` by, for a bound by the Cauchy-Schwarz inequality.
float round_group(const float* x, int count, double levels, double rounding, float* rounded) {
  double absmax = 0, squares = 0, lost = 0;
  for (int i = 0; i < count; ++i) absmax = std::max<double>(absmax, std::abs(x[i]));
  for (int i = 0; i < count; ++i) {
    rounded[i] = absmax > 1e-29 ? std::rint(x[i] * (levels / absmax)) * (absmax / levels) : 0;
    squares += double(x[i]) * x[i];
    lost += std::pow(double(x[i]) - rounded[i], 2);
  }
  constexpr double kMargin = 1.02;  // for the rounding of the bound itself
  const double norm = std::sqrt(squares);
  return kMargin * (norm + kScreenRatio * (std::sqrt(lost) + rounding * norm)) + 1e-30;  // not subnormal
}

}  // namespace

Screen::Screen(const Kernels& kernels, Pool& pool, Matrix head, Matrix copy, Matrix errors)
    : kernels_(kernels),
      pool_(pool),
      head_(head),
      copy_(copy),
      errors_(errors),
      strips_(ceil_div(head.outputs, kStrip)),
      packed_rounded_(packed_input_lines(kernels, copy, kMaxRows)),
      packed_norms_(packed_input_lines(kernels, errors, kMaxRows)),
      bounds_(size_t(kMaxRows) * head.outputs),
      ceilings_(size_t(kMaxRows) * strips_) {
  require(copy.outputs == head.outputs && errors.outputs == head.outputs && !head.bias &&
              copy.inputs == head.inputs && errors.inputs == ceil_div(head.inputs, kGroup),
          "the screen does not fit the head");
}

void Screen::run(const Rows& x, const PackedInput& packed, int top, const Rows& logits) {
  estimate(x, packed.rows, logits);
  computed_.clear();
  // The likeliest strips come first. Their exact logits then show which others may still matter.
  std::vector<float> thresholds(packed.rows), exact;
  for (int row = 0; row < packed.rows; ++row) {
    const auto first = ceilings_.begin() + row * strips_;
    thresholds[row] = kth_highest({first, first + strips_}, top);
  }
  compute(thresholds, packed, logits);
  for (int row = 0; row < packed.rows; ++row, exact.clear()) {
    for (int strip : computed_)
      exact.insert(exact.end(), logits[row] + strip * kStrip, logits[row] + strip_end(strip));
    thresholds[row] = kth_highest(exact, top);
  }
  compute(thresholds, packed, logits);
}

void Screen::estimate(const Rows& x, int rows, const Rows& logits) {
  const LinearKernels& copy = linear_kernels(kernels_, copy_);
  const LinearKernels& errors = linear_kernels(kernels_, errors_);
  const PackedInput rounded{packed_rounded_.data(), rows}, norms{packed_norms_.data(), rows};
  const int inputs = head_.inputs, outputs = head_.outputs;
  const double levels = 127 << (copy.input_bits - 7);
  // The head's product may round its inputs, and both round their sums.
  const int head_bits = linear_kernels(kernels_, head_).input_bits;
  const double rounding = std::ldexp(1, -head_bits) + inputs * 0x1p-22;
  std::vector<float> values(inputs), factors(errors_.inputs);
  for (int row = 0; row < rows; ++row) {
    for (int at = 0; at < inputs; at += kGroup) {
      const int count = std::min(kGroup, inputs - at);
      factors[at / kGroup] = round_group(x[row] + at, count, levels, rounding, &values[at]);
    }
    copy.convert_row(values.data(), inputs, rounded, row);
    errors.convert_row(factors.data(), errors_.inputs, norms, row);
  }
  pool_.for_each(ceil_div(outputs, kPanel), [&](int panel, int) {
    copy.linear(copy_, panel * kPanel, kPanel, rounded, 0, rows, logits.data, logits.stride);
    errors.linear(errors_, panel * kPanel, kPanel, norms, 0, rows, bounds_.data(), outputs);
    for (int row = 0; row < rows; ++row) {
      for (int strip = panel * kStrips; strip < std::min((panel + 1) * kStrips, strips_); ++strip) {
        const int first = strip * kStrip, count = strip_end(strip) - first;
        float *estimates = logits[row] + first, highs[kStrip];
        const float* bounds = &bounds_[size_t(row) * outputs + first];
        kernels_.add(estimates, bounds, count, highs);
        kernels_.add_scaled(bounds, -1, count, estimates);
        const bool is_bounded = kernels_.all_finite(highs, count);
        ceilings_[row * strips_ + strip] = is_bounded ? kernels_.maximum(highs, count) : INFINITY;
      }
    }
  });
}

// Computes, for all rows, the strips that may reach any row's threshold.
void Screen::compute(const std::vector<float>& thresholds, const PackedInput& packed,
                     const Rows& logits) {
  const size_t done = computed_.size();
  for (int strip = 0; strip < strips_; ++strip) {
    bool matters = false;
    for (int row = 0; row < packed.rows; ++row)
      matters |= ceilings_[row * strips_ + strip] >= thresholds[row];
    if (!matters) continue;
    computed_.push_back(strip);
    // NaN reaches no threshold, so it is not computed twice.
    for (int row = 0; row < packed.rows; ++row) ceilings_[row * strips_ + strip] = NAN;
  }
  pool_.for_each(int(computed_.size() - done), [&](int task, int) {
    linear_kernels(kernels_, head_)
        .linear(head_, computed_[done + task] * kStrip, kStrip, packed, 0, packed.rows, logits.data,
                logits.stride);
  });
}

}  // namespace tercet
