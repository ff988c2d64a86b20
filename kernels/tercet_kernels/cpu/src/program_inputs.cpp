// The operations that turn a batch's tokens and positions into rows.
#include <algorithm>
#include <cmath>

#include "program.h"

namespace tercet {

void Program::embed(Matrix table, float scale, int first_token, int image_token, Rows out) {
  check(out, table.inputs, false);
  const bool shard = first_token >= 0, takes_embeddings = image_token < 0;
  require(shard || image_token < table.outputs, "a token id is out of range");
  if (!shard) limits_.vocabulary = std::min(limits_.vocabulary, table.outputs);
  if (takes_embeddings) limits_.embedding_width = std::max(limits_.embedding_width, out.width);
  limits_.needs_embeddings |= takes_embeddings && !shard;
  const auto read_row = linear_kernels(kernels_, table).read_row;
  record_by_row(out, [=](int row) {
    const int id = batch_.token_ids[row];
    if (id < 0 && takes_embeddings && batch_.embeddings.capacity > 0)
      return void(std::copy_n(batch_.embeddings[-1 - id], out.width, out[row]));
    const int index = (id < 0 ? image_token : id) - std::max(first_token, 0);
    if (index < 0 || index >= table.outputs) return void(std::fill_n(out[row], out.width, 0.f));
    read_row(table, index, out[row]);
    if (scale != 1) kernels_.scale(out[row], scale, out.width, out[row]);
  });
}

void Program::input_features(int first, Rows out) {
  check(out, out.width, false);
  require(0 <= first && first <= INT_MAX - out.width, "a column is out of range");
  limits_.embedding_width = std::max(limits_.embedding_width, first + out.width);
  record_by_row(out, [=](int row) {
    if (const int id = batch_.token_ids[row]; id < 0 && batch_.embeddings.capacity > 0)
      std::copy_n(batch_.embeddings[-1 - id] + first, out.width, out[row]);
    else
      std::fill_n(out[row], out.width, 0.f);
  });
}

void Program::token_column(int image_token, Rows out) {
  check(out, 1, false);
  record_by_row(out, [=](int row) {
    *out[row] = float(batch_.token_ids[row] < 0 ? image_token : batch_.token_ids[row]);
  });
}

void Program::by_position(Rows values, Rows out) {
  check(out, 1, false);
  check_constant(values, 1, values.width);
  limits_.positions = std::min(limits_.positions, values.width);
  record_by_row(out, [=](int row) { *out[row] = values.data[places_[row].position]; });
}

void Program::rotations(Rows frequencies, Rows magnitudes, std::vector<int> axes, Rows out) {
  const int half = int(axes.size());
  check(out, 2 * half, false);
  for (const Rows& constant : {frequencies, magnitudes}) check_constant(constant, 1, half);
  for (int axis : axes) require(0 <= axis && axis < 3, "a RoPE axis is out of range");
  record_by_row(out, [=](int row) {
    const auto& positions = batch_.rope_positions;
    for (int i = 0; i < half; ++i) {
      // The product is rounded to float32, as in transformers and so in training.
      const int position = positions.empty() ? places_[row].position : positions[row][axes[i]];
      const float angle = float(position) * frequencies.data[i];
      const float cos = std::cos(angle), sin = std::sin(angle);
      out[row][i] = cos * magnitudes.data[i];
      out[row][half + i] = sin * magnitudes.data[i];
    }
  });
}

void Program::adapters(Rows out) {
  check(out, 1, false);
  record_by_row(out, [=](int row) {
    *out[row] = batch_.adapters.empty() ? -1 : float(batch_.adapters[row]);
  });
}

}  // namespace tercet
