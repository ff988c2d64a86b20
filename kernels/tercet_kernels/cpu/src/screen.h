// Finds an LM head's highest logits without reading most of its weights.
//
// An int8 copy of the head estimates every logit, and a small matrix bounds each estimate's error.
// The head itself is then read only for the strips of tokens that those bounds cannot rule out.
// The highest logits are exactly the whole head's. Each of the others is at most its true value.
#pragma once

#include <algorithm>
#include <vector>

#include "processor.h"

namespace tercet {

// A row of `errors` has, for each group of inputs, the larger of two norms: that of the copy's error,
// and that of the head's or the copy's weights over this ratio.
constexpr float kScreenRatio = 192;

class Screen {
 public:
  Screen(const Kernels& kernels, Pool& pool, Matrix head, Matrix copy, Matrix errors);

  // Each row needs its own strips of the head, and with many the step is bound by arithmetic.
  bool pays(int rows, int top) const { return rows <= kMaxRows && 0 < top && top <= strips_ / 16; }

  // Only the `top` highest of each row of `logits` are exact. `packed` is `x`, as the head takes it.
  void run(const Rows& x, const PackedInput& packed, int top, const Rows& logits);

 private:
  static constexpr int kMaxRows = 4;

  void estimate(const Rows& x, int rows, const Rows& logits);
  void compute(const std::vector<float>& thresholds, const PackedInput& packed, const Rows& logits);
  int strip_end(int strip) const { return std::min((strip + 1) * kStrip, head_.outputs); }

  const Kernels& kernels_;
  Pool& pool_;
  const Matrix head_, copy_, errors_;
  const int strips_;
  std::vector<CacheLine> packed_rounded_, packed_norms_;
  std::vector<float> bounds_;    // [rows, outputs]: how far off each estimate may be
  std::vector<float> ceilings_;  // [rows, strips]: what no logit in the strip exceeds
  std::vector<int> computed_;    // the strips whose logits are exact
};

}  // namespace tercet
