// Activation functions, alone and in a gated MLP.
#pragma once

#include "simd.h"

namespace tercet {
namespace {

INLINE Floats times_sigmoid(Floats x, Floats logit) { return x / (1.f + exp(-logit)); }

INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

// The tanh approximation, as (1 + tanh(y)) / 2 is sigmoid(2 * y).
INLINE Floats gelu(Floats x) {
  return times_sigmoid(x, x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
}

// The normal distribution's tail is Abramowitz and Stegun's formula 26.2.17, good to 1e-7.
INLINE Floats gelu_erf(Floats x) {
  const Floats t = 1.f / fma(greater(x, -x), splat(0.2316419f), splat(1));
  constexpr float kTerms[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
  Floats series = splat(1.330274429f);
  UNROLL for (float term : kTerms) series = fma(series, t, splat(term));
  const Floats tail = series * t * exp(fma(x * x, splat(-0.5f), splat(-0.918938533f)));
  return x * select(x < 0.f, tail, 1.f - tail);
}

INLINE Floats tanh(Floats x) {
  // Near 0 the subtraction would cancel most of the digits, so the Taylor series takes over.
  const Floats square = x * x;
  Floats series = fma(splat(62.f / 2835), square, splat(-17.f / 315));
  series = fma(fma(series, square, splat(2.f / 15)), square, splat(-1.f / 3));
  return select(square < 0.0625f, fma(series * square, x, x), 1.f - 2.f / (1.f + exp(x + x)));
}

INLINE Floats signed_sqrt(Floats x) {
  Floats roots = greater(splat(1e-6f), select(x < 0.f, -x, x));
  UNROLL for (int i = 0; i < kLanes; ++i) roots[i] = __builtin_sqrtf(roots[i]);
  return select(x == 0.f, x, select(x < 0.f, -roots, roots));
}

INLINE Floats at_most(Floats x, float limit) { return select(x > limit, splat(limit), x); }

void activate(const float* x, Function function, int width, float* out) {
  auto map = [&](auto apply) {
    for_vectors(width, [&](int i, int n) { store(out + i, apply(load(x + i, n)), n); });
  };
  switch (function) {
    case Function::gelu: return map([](Floats v) { return gelu(v); });
    case Function::gelu_erf: return map([](Floats v) { return gelu_erf(v); });
    case Function::sigmoid: return map([](Floats v) { return times_sigmoid(splat(1), v); });
    case Function::tanh: return map([](Floats v) { return tanh(v); });
    case Function::signed_sqrt: return map([](Floats v) { return signed_sqrt(v); });
    default: return map([](Floats v) { return silu(v); });
  }
}

void gated(const float* gate, const float* up, const Activation& activation, int width,
           float* out) {
  auto map = [&](auto apply) {
    for_vectors(width, [&](int i, int n) {
      store(out + i, apply(load(gate + i, n), load(up + i, n)), n);
    });
  };
  const float alpha = activation.alpha, limit = activation.limit;
  switch (activation.function) {
    case Function::gelu: return map([](Floats g, Floats u) { return gelu(g) * u; });
    case Function::gelu_erf: return map([](Floats g, Floats u) { return gelu_erf(g) * u; });
    case Function::relu2:
      return map([](Floats g, Floats u) { return select(g < 0.f, Floats{}, g * u); });
    case Function::clamped_swiglu:
      return map([=](Floats g, Floats u) {
        g = at_most(g, limit);
        return times_sigmoid(g, g * alpha) * (greater(splat(-limit), at_most(u, limit)) + 1.f);
      });
    default: return map([](Floats g, Floats u) { return silu(g) * u; });
  }
}

}  // namespace
}  // namespace tercet
