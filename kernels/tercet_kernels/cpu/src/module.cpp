// The Python bindings. Python owns every tensor; keep_alive holds it while C++ points into it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "program.h"
#include "sampling.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace tercet;

namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Vector = Array<float, 1>;
using Table = Array<float, 2>;

// Defines a method that keeps the arguments at these indexes alive as long as `self` (index 1).
template <size_t... Indexes, class Class, class Function>
void def_keeping(Class& type, const char* name, Function function) {
  type.def(name, function, nb::keep_alive<1, Indexes>()...);
}

Rows rows_of(const Table& table, bool sampled = false) {
  return {table.data(), int(table.shape(0)), int(table.shape(1)), sampled};
}

Rows rows_of(const Vector& vector) { return {vector.data(), 1, int(vector.size()), false}; }

size_t block_bytes(int kv_heads, int head_dim) {
  return size_t(kv_heads) * 2 * key_block_pairs(head_dim) * sizeof(Pair);
}

SamplingRow sampling_row_of(nb::handle source) {
  SamplingRow params;
  auto read = [&](const char* name, auto& field) {
    field = nb::cast<std::decay_t<decltype(field)>>(source.attr(name));
  };
  read("uniform", params.uniform);
  read("temperature", params.temperature);
  read("top_k", params.top_k);
  read("top_p", params.top_p);
  read("min_p", params.min_p);
  read("repetition_penalty", params.repetition_penalty);
  read("presence_penalty", params.presence_penalty);
  read("frequency_penalty", params.frequency_penalty);
  read("prompt", params.prompt);
  read("output", params.output);
  read("logprobs", params.logprobs);
  for (nb::handle entry : source.attr("bias").attr("items")())
    params.bias.push_back(nb::cast<std::pair<int, float>>(entry));
  if (nb::object mask = source.attr("mask"); !mask.is_none()) {
    const auto words = nb::cast<Array<const int32_t, 1>>(mask);
    params.mask.assign(words.data(), words.data() + words.size());
  }
  return params;
}

void bind_tensors(nb::module_& module) {
  nb::class_<Rows>(module, "Rows")
      .def(
          "__init__",
          [](Rows* self, Table values, bool sampled) { new (self) Rows(rows_of(values, sampled)); },
          nb::keep_alive<1, 2>());

  nb::class_<Matrix>(module, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, Array<int32_t, 4> words, std::optional<Array<uint8_t, 3>> groups,
             std::optional<Vector> bias, int inputs, int outputs, int bits) {
            const size_t panels = ceil_div(outputs, kPanel);
            const size_t group_bytes = panels * ceil_div(inputs, kGroup) * sizeof(GroupScales);
            require(bits == 16 || bits == 8 || bits == 4, "weights must have 16, 8 or 4 bits");
            require(bits == 16 || (groups && groups->size() == group_bytes),
                    "the scales do not fit the matrix");
            require(words.size() == panels * kPanel * word_count(inputs, bits) &&
                        (!bias || bias->size() == size_t(outputs)),
                    "the words or the bias do not fit the matrix");
            new (self) Matrix{reinterpret_cast<const uint32_t*>(words.data()),
                              groups ? reinterpret_cast<GroupScales*>(groups->data()) : nullptr,
                              bias ? bias->data() : nullptr, inputs, outputs, bits};
          },
          "words"_a, "groups"_a.none(), "bias"_a.none(), "inputs"_a, "outputs"_a, "bits"_a,
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>())
      .def_ro("inputs", &Matrix::inputs)
      .def_ro("outputs", &Matrix::outputs);

  nb::class_<Cache>(module, "Cache")
      .def("__init__",
           [](Cache* self, Array<uint8_t, 1> memory, int kv_heads, int head_dim) {
             require(kv_heads > 0 && head_dim > 0 && head_dim <= kMaxHeadDim && head_dim % 2 == 0,
                     "the cache's shape is out of range");
             const int blocks = int(memory.size() / block_bytes(kv_heads, head_dim));
             new (self) Cache{reinterpret_cast<Pair*>(memory.data()), blocks, kv_heads, head_dim};
           },
           nb::keep_alive<1, 2>())
      .def_ro("kv_heads", &Cache::kv_heads)
      .def_ro("head_dim", &Cache::head_dim);
}

void bind_program(nb::module_& module) {
  nb::class_<Program> type(module, "Program");
  type.def(nb::init<Processor&, int, int>(), nb::keep_alive<1, 2>());
  def_keeping<2, 3>(type, "embed", &Program::embed);
  def_keeping<2, 3, 4>(type, "linear", &Program::linear);
  def_keeping<2, 3>(type, "gated_silu", &Program::gated_silu);
  def_keeping<2, 4>(type, "columns", &Program::columns);
  def_keeping<2>(type, "host_call", &Program::host_call);
  def_keeping<2, 3, 4, 5, 8>(type, "experts", &Program::experts);
  def_keeping<2>(type, "adapters", &Program::adapters);
  def_keeping<2, 3, 4, 5, 6, 7>(type, "add_adapted", &Program::add_adapted);
  def_keeping<2, 3, 5>(type, "head_norm",
                       [](Program& self, Rows x, Table weights, float eps, Rows out) {
                         self.head_norm(x, rows_of(weights), eps, out);
                       });
  def_keeping<2, 3, 6>(type, "attention", &Program::attention);
  def_keeping<2, 3>(type, "sampled_rows", &Program::sampled_rows);
  def_keeping<2, 3, 5>(type, "rms_norm",
                       [](Program& self, Rows x, Vector weight, float eps, Rows out) {
                         self.rms_norm(x, rows_of(weight), eps, out);
                       });
  def_keeping<2, 3, 4, 6, 7>(
      type, "add_rms_norm",
      [](Program& self, Rows x, Rows residual, Vector weight, float eps, Rows out, Rows total) {
        self.add_rms_norm(x, residual, rows_of(weight), eps, out, total);
      });
  def_keeping<2, 3, 4, 5>(type, "rope_and_store",
                          [](Program& self, Rows qkv, Table rotations, Cache cache, Rows out) {
                            self.rope_and_store(qkv, rows_of(rotations), cache, out);
                          });
  type.def(
      "run",
      [](Program& self, std::vector<int> token_ids,
         std::vector<std::tuple<int, int, std::vector<int>, int>> spans,
         std::optional<Table> embeddings, std::vector<int> adapters) {
        const Rows input_embeddings = embeddings ? rows_of(*embeddings) : Rows{};
        Batch batch{std::move(token_ids), {}, input_embeddings, std::move(adapters)};
        for (auto& [start, length, blocks, samples] : spans)
          batch.spans.push_back({start, length, std::move(blocks), samples});
        nb::gil_scoped_release release;
        return self.run(std::move(batch));
      },
      "token_ids"_a, "spans"_a, "embeddings"_a.none(), "adapters"_a);
}

}  // namespace

NB_MODULE(_native, module) {
  // A hung step thread is abandoned along with its objects, which nanobind would report as leaks.
  nb::set_leak_warnings(false);
  module.attr("PANEL") = kPanel;
  module.attr("STRIP") = kStrip;
  module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  module.def("variants", &variants);
  module.def("block_bytes", &block_bytes);

  nb::class_<Processor>(module, "Processor")
      .def(nb::init<const std::string&, int>())
      .def("sample", [](Processor& self, Table logits, nb::sequence sources) {
        std::vector<SamplingRow> rows;
        for (nb::handle source : sources) rows.push_back(sampling_row_of(source));
        require(rows.size() == logits.shape(0), "there must be one sampling row for each row of logits");
        nb::gil_scoped_release release;
        return sample(self, logits.data(), int(logits.shape(1)), rows);
      });

  bind_tensors(module);
  bind_program(module);
}
