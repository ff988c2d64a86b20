// The operations that rearrange rows, or compute within one.
#include <algorithm>

#include "program.h"

namespace tercet {

void Program::sampled_rows(Rows x, Rows out) {
  check(x, out.width, false);
  check(out, out.width, true);
  record_by_row(out, [=](int row) { std::copy_n(x[sampled_[row]], x.width, out[row]); });
}

void Program::concat(std::vector<Rows> parts, int heads, Rows out) {
  int width = 0;
  for (const Rows& part : parts) {
    require(heads > 0 && part.width % heads == 0, "a part is not a whole number of heads");
    if (part.width > 0) check(part, part.width, out.sampled);
    width += part.width;
  }
  check(out, width, out.sampled);
  record_by_row(out, [=](int row) {
    float* next = out[row];
    for (int head = 0; head < heads; ++head)
      for (const Rows& part : parts)
        next = std::copy_n(part[row] + head * (part.width / heads), part.width / heads, next);
  });
}

void Program::columns(Rows x, std::vector<int> order, Rows out) {
  check(x, x.width, x.sampled);
  check(out, int(order.size()), x.sampled);
  for (int column : order) require(0 <= column && column < x.width, "a column is out of range");
  record_by_row(x, [x, order, out](int row) {
    for (int i = 0; i < out.width; ++i) out[row][i] = x[row][order[i]];
  });
}

void Program::host_call(Rows x, std::function<void(int rows)> call) {
  record([=] { call(count(x)); });
}

void Program::add(Rows x, Rows y, Rows out) {
  for (const Rows& rows : {x, y, out}) check(rows, x.width, x.sampled);
  record_by_row(x, [=](int row) { kernels_.add(x[row], y[row], x.width, out[row]); });
}

void Program::scale(Rows x, float factor, Rows out) {
  for (const Rows& rows : {x, out}) check(rows, x.width, x.sampled);
  record_by_row(x, [=](int row) { kernels_.scale(x[row], factor, x.width, out[row]); });
}

void Program::multiply(Rows x, Rows y, Rows out) {
  check(y, y.width, x.sampled);
  const int dim = x.width / y.width;
  for (const Rows& rows : {x, out}) check(rows, y.width * dim, x.sampled);
  record_by_row(x, [=](int row) {
    if (dim == 1) return kernels_.multiply(x[row], y[row], x.width, out[row]);
    for (int head = 0; head < y.width; ++head)
      kernels_.scale(x[row] + head * dim, y[row][head], dim, out[row] + head * dim);
  });
}

void Program::head_sums(Rows x, Rows out) {
  check(out, out.width, x.sampled);
  const int dim = x.width / out.width;
  check(x, out.width * dim, x.sampled);
  record_by_row(x, [=](int row) {
    for (int head = 0; head < out.width; ++head)
      out[row][head] = kernels_.sum(x[row] + head * dim, dim);
  });
}

void Program::activate(Rows x, Function function, Rows out) {
  for (const Rows& rows : {x, out}) check(rows, x.width, x.sampled);
  record_by_row(x, [=](int row) { kernels_.activate(x[row], function, x.width, out[row]); });
}

void Program::gated(Rows gate_up, Activation activation, Rows out) {
  const int up = activation.up_offset(out.width);
  check(gate_up, up + out.width, out.sampled);
  check(out, out.width, out.sampled);
  record_by_row(out, [=](int row) {
    kernels_.gated(gate_up[row], gate_up[row] + up, activation, out.width, out[row]);
  });
}

void Program::rms_norm(Rows x, Rows weight, float eps, Rows out) {
  check_constant(weight, 1, x.width);
  for (const Rows& rows : {x, out}) check(rows, weight.width, x.sampled);
  record_by_row(x, [=](int row) {
    kernels_.rms_norm(x[row], weight.data, eps, x.width, out[row]);
  });
}

void Program::layer_norm(Rows x, Rows weight, Rows bias, float eps, Rows out) {
  check_constant(weight, 1, x.width);
  if (bias.data) check_constant(bias, 1, x.width);
  for (const Rows& rows : {x, out}) check(rows, weight.width, x.sampled);
  record_by_row(x, [=](int row) {
    kernels_.layer_norm(x[row], weight.data, bias.data, eps, x.width, out[row]);
  });
}

void Program::head_norm(Rows x, Rows weights, float eps, Rows out) {
  const int dim = weights.width, normed = weights.capacity * dim;
  require(normed <= x.width, "there are more weights than heads");
  for (const Rows& rows : {x, out}) check(rows, x.width, x.sampled);
  record_by_row(x, [=](int row) {
    for (int at = 0; at < normed; at += dim)
      kernels_.rms_norm(x[row] + at, weights.data + at, eps, dim, out[row] + at);
    std::copy(x[row] + normed, x[row] + x.width, out[row] + normed);
  });
}

void Program::rope(Rows x, Rows rotations, Rows out) {
  const int dim = rotations.width / 2 * 2;
  check(rotations, dim, x.sampled);
  const int heads = x.width / dim;
  for (const Rows& rows : {x, out}) check(rows, heads * dim, x.sampled);
  record_by_row(x, [=](int row) { kernels_.rope(x[row], rotations[row], heads, dim, out[row]); });
}

}  // namespace tercet
