// The Python bindings. Python owns every tensor; keep_alive holds it while C++ points into it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#ifdef __linux__
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "compress.h"
#include "hardware.h"
#include "program.h"
#include "sampling.h"
#include "screen.h"
#include "self_check.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace tercet;

namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Vector = Array<float, 1>;
using Table = Array<float, 2>;
using Memory = Array<uint8_t, 3>;  // the pool of blocks: [pages, blocks, page_bytes]
using TypedScales = std::pair<ScaleType, Array<uint8_t, 3>>;

template <class Method, size_t... Indexes>
void def_keeping(nb::class_<Program>& type, const char* name, Method method,
                 std::index_sequence<Indexes...>) {
  type.def(name, method, nb::keep_alive<1, Indexes + 2>()...);
}

// Defines a method whose arguments stay alive as long as the program.
template <class... Arguments>
void def_operation(nb::class_<Program>& type, const char* name,
                   void (Program::*method)(Arguments...)) {
  def_keeping(type, name, method, std::index_sequence_for<Arguments...>());
}

Rows rows_of(const Table& table, bool sampled = false) {
  const int width = int(table.shape(1));
  return {table.data(), int(table.shape(0)), width, width, sampled};
}

Scales scales_of(const std::optional<TypedScales>& given, size_t count) {
  if (!given) return {};
  const auto& [type, bytes] = *given;
  const size_t size = type == ScaleType::float32 ? 4 : type < ScaleType::int8 ? 2 : 1;
  require(bytes.size() == count * size, "the scales do not fit the matrix");
  return {bytes.data(), type};
}

size_t block_bytes(CacheKind kind, int kv_heads, int head_dim, int group_size, bool int8) {
  require(!int8 || kind == CacheKind::kv, "only keys and values can be int8");
  require(kv_heads > 0 && head_dim > 0 && head_dim <= kMaxHeadDim && head_dim % 2 == 0 &&
              0 < group_size && group_size <= kMaxGroupSize,
          "the cache's shape is out of range");
  const size_t key_bytes = padded(head_dim) / 2 * sizeof(Pair);
  if (kind == CacheKind::index) return ceil_div(kBlockSize, group_size) * key_bytes;
  if (kind == CacheKind::latent) return kBlockSize * key_bytes;
  return size_t(kv_heads) * head_words(head_dim, int8) * sizeof(uint32_t);
}

SamplingRow sampling_row_of(nb::handle source) {
  SamplingRow params;
  auto read = [&](const char* name, auto& field) {
    field = nb::cast<std::decay_t<decltype(field)>>(source.attr(name));
  };
  read("seed", params.seed);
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

// Moves the page at each address to that NUMA node. Returns each one's node, or a negative error.
std::vector<int> move_pages(std::vector<uintptr_t> addresses, std::vector<int> nodes) {
  require(addresses.size() == nodes.size(), "each page needs a node");
  std::vector<int> results(nodes.size(), -ENOSYS);
#ifdef __linux__
  syscall(SYS_move_pages, 0, nodes.size(), addresses.data(), nodes.data(), results.data(),
          MPOL_MF_MOVE);
#endif
  return results;
}

void bind_tensors(nb::module_& module) {
  nb::class_<Rows>(module, "Rows")
      .def(
          "__init__",
          [](Rows* self, Table values, bool sampled) { new (self) Rows(rows_of(values, sampled)); },
          nb::keep_alive<1, 2>())
      .def("__init__", [](Rows* self) { new (self) Rows{}; })
      .def(
          "columns",
          [](const Rows& self, int first, int width) {
            require(first >= 0 && width >= 0 && width <= self.width - first,
                    "a column is out of range");
            return Rows{self.data + first, self.capacity, width, self.stride, self.sampled};
          },
          nb::keep_alive<0, 1>());

  auto formats = nb::enum_<Format>(module, "Format");
  int index = 0;
  for (auto name : {"bfloat16", "fp8", "int2", "int3", "int4", "int5", "int6", "int8", "iq2_xxs",
                    "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4", "fp4", "nvfp4", "float32",
                    "compressed"})
    formats.value(name, Format(index++));
  auto types = nb::enum_<ScaleType>(module, "ScaleType");
  index = 0;
  for (auto name :
       {"float32", "float16", "bfloat16", "int8", "uint8", "float8_e4m3fn", "float8_e8m0fnu"})
    types.value(name, ScaleType(index++));

  nb::class_<Matrix>(module, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, Format format, int inputs, int outputs, Array<int32_t, 4> words,
             std::optional<Vector> bias, std::array<std::optional<TypedScales>, 6> scales,
             std::optional<Array<int32_t, 1>> codebooks) {
            const size_t columns = size_t(ceil_div(outputs, kPanel)) * kPanel;
            require(words.size() == columns * word_count(inputs, format) &&
                        (!bias || bias->size() == size_t(outputs)),
                    "the words or the bias do not fit the matrix");
            require(bits_of(format) > 8 || scales[0], "the matrix has no scales");
            const bool is_compressed = format == Format::compressed || format == Format::fp8;
            const size_t least = has_grid(format) ? kTableWords + kMaxGridEntries
                                 : is_compressed  ? columns / kPanel * codebook_words(inputs)
                                                  : 0;
            require((codebooks ? codebooks->size() : 0) >= least,
                    "the codebooks do not fit the matrix");
            require(may_have_offsets(format) || !(scales[1] || scales[2]),
                    "this format has no zero points or mins");
            const bool is_paired = scales[0] && has_paired_scales(format, scales[0]->first);
            const size_t groups = columns * scale_count(inputs, group_of(format) << is_paired);
            const size_t superblocks = columns * scale_count(inputs, kSuperblock);
            new (self) Matrix{reinterpret_cast<const uint32_t*>(words.data()),
                              bias ? bias->data() : nullptr, inputs, outputs, format,
                              scales_of(scales[0], groups), scales_of(scales[1], groups),
                              scales_of(scales[2], groups), scales_of(scales[3], superblocks),
                              scales_of(scales[4], superblocks),
                              scales_of(scales[5], columns * scale_count(inputs, kGroup)),
                              codebooks ? reinterpret_cast<uint32_t*>(codebooks->data()) : nullptr};
          },
          "format"_a, "inputs"_a, "outputs"_a, "words"_a, "bias"_a.none(), "scales"_a,
          "codebooks"_a.none(), nb::keep_alive<1, 5>(), nb::keep_alive<1, 6>(),
          nb::keep_alive<1, 7>(), nb::keep_alive<1, 8>())
      .def_ro("inputs", &Matrix::inputs)
      .def_ro("outputs", &Matrix::outputs);
}

void bind_caches(nb::module_& module) {
  nb::enum_<CacheKind>(module, "CacheKind")
      .value("kv", CacheKind::kv)
      .value("latent", CacheKind::latent)
      .value("index", CacheKind::index);
  module.def("block_bytes", &block_bytes);

  nb::class_<Cache>(module, "Cache")
      .def(
          "__init__",
          [](Cache* self, Memory pool, std::tuple<int, size_t, size_t> place, CacheKind kind,
             int kv_heads, int head_dim, int group_size, bool int8, int value_dim) {
            const auto [group, page, offset] = place;
            const size_t blocks = pool.shape(1), page_bytes = pool.shape(2);
            const size_t size = block_bytes(kind, kv_heads, head_dim, group_size, int8);
            require(group >= 0 && page < pool.shape(0) && (offset | page_bytes) % 4 == 0 &&
                        offset + size <= page_bytes,
                    "the cache is outside the pool");
            require(kind == CacheKind::kv ? value_dim == head_dim
                                          : kv_heads == 1 && 0 < value_dim && value_dim <= head_dim,
                    "the cache's shape is out of range");
            auto* data = reinterpret_cast<Pair*>(pool.data() + page * blocks * page_bytes + offset);
            new (self) Cache{data, page_bytes / sizeof(Pair), int(blocks), group, kind,
                             kv_heads, head_dim, value_dim, group_size, int8};
          },
          nb::keep_alive<1, 2>())
      .def_ro("kv_heads", &Cache::kv_heads)
      .def_ro("head_dim", &Cache::head_dim)
      .def_ro("value_dim", &Cache::value_dim);

  nb::class_<State>(module, "State")
      .def(
          "__init__",
          [](State* self, Array<float, 3> pool, size_t first, size_t size, int state_blocks) {
            require(state_blocks >= 0 &&
                        first + size <= state_blocks * pool.shape(0) * pool.shape(2),
                    "the state is outside its blocks");
            new (self) State{pool.data(), int(pool.shape(0)), int(pool.shape(1)),
                             int(pool.shape(2)), first, size, state_blocks};
          },
          nb::keep_alive<1, 2>());
}

void bind_options(nb::module_& module) {
  nb::enum_<Function>(module, "Function")
      .value("silu", Function::silu)
      .value("gelu", Function::gelu)
      .value("gelu_erf", Function::gelu_erf)
      .value("relu2", Function::relu2)
      .value("sigmoid", Function::sigmoid)
      .value("tanh", Function::tanh)
      .value("signed_sqrt", Function::signed_sqrt)
      .value("clamped_swiglu", Function::clamped_swiglu);
  nb::class_<Activation>(module, "Activation").def(nb::init<Function, float, float>());
  nb::class_<Routing>(module, "Routing")
      .def(nb::init<int, bool, bool, std::vector<float>, int, int, std::vector<float>>());
}

void bind_program(nb::module_& module) {
  nb::class_<Program> type(module, "Program");
  type.def(nb::init<Processor&, int, int, int>(), nb::keep_alive<1, 2>());
  def_operation(type, "embed", &Program::embed);
  def_operation(type, "input_features", &Program::input_features);
  def_operation(type, "token_column", &Program::token_column);
  def_operation(type, "by_position", &Program::by_position);
  def_operation(type, "rotations", &Program::rotations);
  def_operation(type, "adapters", &Program::adapters);
  def_operation(type, "sampled_rows", &Program::sampled_rows);
  def_operation(type, "concat", &Program::concat);
  def_operation(type, "columns", &Program::columns);
  def_operation(type, "host_call", &Program::host_call);
  def_operation(type, "add", &Program::add);
  def_operation(type, "scale", &Program::scale);
  def_operation(type, "multiply", &Program::multiply);
  def_operation(type, "head_sums", &Program::head_sums);
  def_operation(type, "activate", &Program::activate);
  def_operation(type, "gated", &Program::gated);
  def_operation(type, "rms_norm", &Program::rms_norm);
  def_operation(type, "layer_norm", &Program::layer_norm);
  def_operation(type, "head_norm", &Program::head_norm);
  def_operation(type, "rope", &Program::rope);
  def_operation(type, "linear", &Program::linear);
  def_operation(type, "screened_linear", &Program::screened_linear);
  def_operation(type, "head_linear", &Program::head_linear);
  def_operation(type, "experts", &Program::experts);
  def_operation(type, "add_adapted", &Program::add_adapted);
  def_operation(type, "rope_and_store", &Program::rope_and_store);
  def_operation(type, "store", &Program::store);
  def_operation(type, "top_groups", &Program::top_groups);
  def_operation(type, "attention", &Program::attention);
  def_operation(type, "span_attention", &Program::span_attention);
  def_operation(type, "causal_conv", &Program::causal_conv);
  def_operation(type, "gated_delta_rule", &Program::gated_delta_rule);
  def_operation(type, "selective_scan", &Program::selective_scan);

  using SpanTuple = std::tuple<int, int, std::vector<Blocks>, int, Blocks, Span::Saves>;
  type.def(
      "run",
      [](Program& self, std::vector<int> token_ids, std::vector<SpanTuple> spans,
         std::optional<Table> embeddings, std::vector<int> adapters,
         std::vector<std::array<int, 3>> rope_positions, std::vector<int> visible_ends,
         int top_logits) {
        Batch batch{std::move(token_ids), {}, embeddings ? rows_of(*embeddings) : Rows{},
                    std::move(adapters), std::move(rope_positions), std::move(visible_ends),
                    top_logits};
        for (auto& [start, length, tables, samples, state, saves] : spans)
          batch.spans.push_back(
              {start, length, std::move(tables), samples, std::move(state), std::move(saves)});
        nb::gil_scoped_release release;
        return self.run(std::move(batch));
      },
      "token_ids"_a, "spans"_a, "embeddings"_a.none(), "adapters"_a, "rope_positions"_a,
      "visible_ends"_a, "top_logits"_a);
}

}  // namespace

NB_MODULE(_native, module) {
  // A hung step thread is abandoned along with its objects, which nanobind would report as leaks.
  nb::set_leak_warnings(false);
  module.attr("MAX_GRID_ENTRIES") = kMaxGridEntries;
  module.attr("PANEL") = kPanel;
  module.attr("STRIP") = kStrip;
  module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  module.attr("SCREEN_RATIO") = kScreenRatio;
  module.def("move_pages", &move_pages);
  module.def("built_variants", &built_variants);
  module.def("processor_vendor", &processor_vendor);
  module.def("processor_features", &processor_features);
  module.def("passes_self_check", &passes_self_check);

  nb::class_<Processor>(module, "Processor")
      .def(nb::init<const std::string&, int>())
      .def("pin", [](Processor& self, int thread, std::vector<int> cpus) {
        return self.pool.pin(thread, cpus);
      })
      .def("start_trace", [](Processor& self) { self.pool.trace.emplace(); })
      .def("end_trace", [](Processor& self) { return std::exchange(self.pool.trace, {}).value(); })
      .def("compress",
           [](Processor& self, Format format, int inputs, Array<int32_t, 4> words) {
             const int outputs = int(words.shape(1)) * kPanel;
             require(words.size() == size_t(outputs) * word_count(inputs, format),
                     "the words do not fit the matrix");
             auto* data = reinterpret_cast<uint32_t*>(words.data());
             const auto codebooks = [&] {
               nb::gil_scoped_release release;
               return compress(self.pool, format, data, inputs, outputs);
             }();
             return nb::bytearray(codebooks.data(), codebooks.size() * sizeof(uint32_t));
           })
      .def("sample", [](Processor& self, Table logits, nb::sequence sources) {
        std::vector<SamplingRow> rows;
        for (nb::handle source : sources) rows.push_back(sampling_row_of(source));
        require(rows.size() == logits.shape(0),
                "there must be one sampling row for each row of logits");
        nb::gil_scoped_release release;
        return sample(self, logits.data(), int(logits.shape(1)), rows);
      });

  bind_tensors(module);
  bind_caches(module);
  bind_options(module);
  bind_program(module);
}
