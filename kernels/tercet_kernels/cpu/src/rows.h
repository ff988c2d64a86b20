// Elementwise kernels and reductions over one row.
#pragma once

#include "simd.h"

namespace tercet {
namespace {

void add(const float* x, const float* y, int width, float* out) {
  for_vectors(width, [&](int i, int n) { store(out + i, load(x + i, n) + load(y + i, n), n); });
}

void multiply(const float* x, const float* y, int width, float* out) {
  for_vectors(width, [&](int i, int n) { store(out + i, load(x + i, n) * load(y + i, n), n); });
}

void scale(const float* x, float factor, int width, float* out) {
  for_vectors(width, [&](int i, int n) { store(out + i, load(x + i, n) * factor, n); });
}

void add_scaled(const float* x, float factor, int width, float* total) {
  for_vectors(width, [&](int i, int n) {
    store(total + i, fma(load(x + i, n), splat(factor), load(total + i, n)), n);
  });
}

float sum(const float* x, int width) {
  Floats total{};
  for_vectors(width, [&](int i, int n) { total += load(x + i, n); });
  return sum_of(total);
}

float sum_of_squares(const float* x, int width) {
  Floats squares{};
  for_vectors(width, [&](int i, int n) { squares = fma(load(x + i, n), load(x + i, n), squares); });
  return sum_of(squares);
}

void rms_norm(const float* x, const float* weight, float eps, int width, float* out) {
  const float scale = 1 / __builtin_sqrtf(sum_of_squares(x, width) / width + eps);
  for_vectors(width, [&](int i, int n) {
    store(out + i, load(x + i, n) * scale * load(weight + i, n), n);
  });
}

void layer_norm(const float* x, const float* weight, const float* bias, float eps, int width,
                float* out) {
  const float mean = sum(x, width) / width;
  for_vectors(width, [&](int i, int n) { store(out + i, load(x + i, n) - mean, n); });
  rms_norm(out, weight, eps, width, out);
  if (bias) add(out, bias, width, out);
}

bool all_finite(const float* x, int count) {
  Floats zeros{};  // 0 * x is NaN if x is infinite or NaN
  for_vectors(count, [&](int i, int n) { zeros += load(x + i, n) * 0.f; });
  return sum_of(zeros) == 0;
}

float maximum(const float* x, int count) {
  Floats maxima = splat(-kInfinity);
  for_vectors(count, [&](int i, int n) { maxima = greater(maxima, load(x + i, n, -kInfinity)); });
  return max_of(maxima);
}

float exponentiate(const float* x, int count, float shift, float scale, float* out) {
  Floats total{};
  for_vectors(count, [&](int i, int n) {
    Floats weight = exp((load(x + i, n, -kInfinity) - shift) * scale);
    store(out + i, weight, n);
    total += weight;
  });
  return sum_of(total);
}

Tally tally_at_least(const float* x, int count, float threshold) {
  Floats counts{}, total{};
  for_vectors(count, [&](int i, int n) {
    Floats value = load(x + i, n, -kInfinity);
    counts += select(value >= threshold, splat(1), Floats{});
    total += select(value >= threshold, value, Floats{});
  });
  return {int(sum_of(counts)), sum_of(total)};
}

}  // namespace
}  // namespace tercet
