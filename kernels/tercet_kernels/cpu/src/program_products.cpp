// The operations that multiply rows by weights.
#include <algorithm>

#include "program.h"
#include "screen.h"

namespace tercet {

void Program::linear(Rows x, Matrix matrix, Rows out) { head_linear(x, {matrix}, out); }

void Program::screened_linear(Rows x, Matrix head, Matrix copy, Matrix errors, Rows out) {
  const auto screen = std::make_shared<Screen>(kernels_, pool_, head, copy, errors);
  linear(x, head, out);
  operations_.back() = [=, whole = operations_.back()] {
    const int rows = count(out), top = batch_.top_logits;
    rows > 0 && screen->pays(rows, top) ? screen->run(x, {packed_.data(), rows}, top, out) : whole();
  };
}

void Program::head_linear(Rows x, Stack matrices, Rows out) {
  check_stack(matrices);
  const int heads = int(matrices.size()), inputs = matrices[0].inputs,
            outputs = matrices[0].outputs, panels = ceil_div(outputs, kPanel);
  check(x, heads * inputs, x.sampled);
  check(out, heads * outputs, x.sampled);
  const LinearKernels format = linear_kernels(kernels_, matrices[0]);
  const size_t row_bytes = size_t(ceil_div(inputs, kSlice)) * format.slice_bytes;
  with_room(packed_, heads * row_bytes * x.capacity);
  auto packed_input = [=](int head, int rows) {
    return PackedInput{reinterpret_cast<char*>(packed_.data()) + head * row_bytes * rows, rows};
  };
  record_by_row(x, [=](int row) {
    for (int head = 0; head < heads; ++head)
      format.convert_row(x[row] + head * inputs, inputs, packed_input(head, count(x)), row);
  });
  record([=] {
    const int rows = count(out), groups = ceil_div(rows, kLinearRows);
    const int columns = task_columns(heads * panels * groups, pool_.threads());
    const int parts = ceil_div(outputs, columns);
    pool_.for_each(heads * parts * groups, [&](int task, int) {
      const int group = task % groups, part = task / groups % parts, head = task / groups / parts;
      const int row = rows * group / groups, end = rows * (group + 1) / groups;
      linear_kernels(kernels_, matrices[head])
          .linear(matrices[head], part * columns, columns, packed_input(head, rows), row, end - row,
                  out[row] + head * outputs, out.stride);
    });
  });
}

// `weights` is working memory, for each row's routing weights.
void Program::experts(Rows x, Rows logits, Stack gate_up, Stack down, Routing routing,
                      Activation activation, Rows weights, Rows out) {
  const int top_k = routing.top_k;
  routing.check(logits.width);
  grouped_.reserve(x.capacity * top_k, gate_up, down);
  const int intermediate = down[0].inputs, up = activation.up_offset(intermediate);
  require(gate_up[0].outputs == up + intermediate, "the experts' matrices do not fit each other");
  check(x, gate_up[0].inputs, x.sampled);
  check(logits, int(down.size()), x.sampled);
  check(weights, top_k, x.sampled);
  check(out, down[0].outputs, x.sampled);
  record_by_row(x, [=](int row) {
    routing.choose(kernels_, logits[row], logits.width, &grouped_.choices[row * top_k],
                   weights[row]);
  });
  record([=] {
    grouped_.run(
        count(x) * top_k, gate_up, down, [&](int route) { return x[route / top_k]; },
        [&](float* row) { kernels_.gated(row, row + up, activation, intermediate, row); });
  });
  record_by_row(out, [=](int row) {
    std::fill_n(out[row], out.width, 0.f);
    for (int rank = 0; rank < top_k; ++rank)
      kernels_.add_scaled(grouped_.result(row * top_k + rank), weights[row][rank], out.width,
                          out[row]);
  });
}

void Program::add_adapted(Rows y, Rows x, Rows adapters, Stack down, Stack up, Rows out) {
  grouped_.reserve(x.capacity, down, up);
  require(down[0].outputs == up[0].inputs, "the adapters' matrices do not fit each other");
  check(x, down[0].inputs, x.sampled);
  check(adapters, 1, x.sampled);
  for (const Rows& rows : {y, out}) check(rows, up[0].outputs, x.sampled);
  record([=] {
    for (int row = 0; row < count(x); ++row) {
      require(*adapters[row] < down.size(), "an adapter is out of range");
      grouped_.choices[row] = int(*adapters[row]);
    }
    grouped_.run(count(x), down, up, [&](int row) { return x[row]; }, [](float*) {});
  });
  record_by_row(out, [=](int row) {
    if (*adapters[row] >= 0) return kernels_.add(y[row], grouped_.result(row), y.width, out[row]);
    std::copy_n(y[row], y.width, out[row]);
  });
}

}  // namespace tercet
