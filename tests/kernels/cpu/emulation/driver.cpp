// The extension's C++ as a program of its own, for a machine that has no Python. See remote.py.
//
// It answers requests on stdin. Each has arrays, and then a list of numbers that says what to do
// with them. The reply has the arrays again, and then a list of numbers.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <string>
#include <type_traits>

#include "hardware.h"
#include "program.h"
#include "sampling.h"

namespace {

using namespace tercet;

void receive(void* data, size_t size) {
  if (fread(data, 1, size, stdin) != size) _Exit(0);
}

uint64_t receive_size() {
  uint64_t size;
  receive(&size, sizeof size);
  return size;
}

// It ends where an unmapped page begins, so that any access past its end is fatal.
struct Array {
  const size_t size = receive_size(), page = getpagesize();
  const size_t mapped = (size + page - 1) / page * page + page;
  char* const start = static_cast<char*>(
      mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  char* const data = start + mapped - page - size;

  Array() {
    mprotect(data + size, page, PROT_NONE);
    receive(data, size);
  }
  ~Array() { munmap(start, mapped); }
};

class Request {
 public:
  Request() : arrays_(receive_size()), numbers_(receive_size()) {
    receive(numbers_.data(), numbers_.size() * sizeof(double));
  }

  template <class T>
  T take() {
    T value{};
    read(value);
    return value;
  }

  void reply(const std::vector<double>& numbers) const {
    for (const Array& array : arrays_) fwrite(array.data, 1, array.size, stdout);
    const uint64_t count = numbers.size();
    fwrite(&count, sizeof count, 1, stdout);
    fwrite(numbers.data(), sizeof(double), count, stdout);
    fflush(stdout);
  }

 private:
  template <class... T>
  void all(T&... values) {
    (read(values), ...);
  }

  template <class T>
  void read(T& value) {
    if constexpr (std::is_enum_v<T>) value = T(take<int>());
    else value = T(numbers_.at(next_++));
  }
  template <class T>
  void read(T*& pointer) {
    if (const int array = take<int>(); array >= 0)
      pointer = reinterpret_cast<T*>(arrays_.at(array).data + take<size_t>());
  }
  template <class T>
  void read(std::vector<T>& values) {
    values.resize(take<size_t>());
    for (T& value : values) read(value);
  }
  template <class T>
  void read(std::optional<T>& value) {
    for (const T& given : take<std::vector<T>>()) value = given;
  }
  template <class A, class B>
  void read(std::pair<A, B>& pair) {
    all(pair.first, pair.second);
  }
  void read(std::string& text) {
    for (char letter : take<std::vector<char>>()) text += letter;
  }

  void read(Rows& x) { all(x.data, x.capacity, x.width, x.stride, x.sampled); }
  void read(Scales& x) { all(x.data, x.type); }
  void read(Matrix& x) {
    all(x.words, x.bias, x.inputs, x.outputs, x.format, x.scales, x.zeros, x.mins, x.super_scales,
        x.super_mins, x.high_bits, x.codebooks);
  }
  void read(Cache& x) {
    all(x.data, x.block_stride, x.blocks, x.group, x.kind, x.kv_heads, x.head_dim, x.value_dim,
        x.group_size, x.int8);
  }
  void read(State& x) { all(x.pool, x.pages, x.blocks, x.page_size, x.first, x.size, x.state_blocks); }
  void read(Activation& x) { all(x.function, x.alpha, x.limit); }
  void read(Routing& x) {
    all(x.top_k, x.normalize, x.sigmoid, x.bias, x.groups, x.top_groups, x.scales);
  }
  void read(Span& x) { all(x.start, x.length, x.tables, x.samples, x.state, x.saves); }
  void read(Batch& x) {
    all(x.token_ids, x.spans, x.embeddings, x.adapters, x.visible_ends, x.top_logits);
  }
  void read(SamplingRow& x) {
    all(x.seed, x.temperature, x.top_k, x.top_p, x.min_p, x.repetition_penalty,
        x.presence_penalty, x.frequency_penalty, x.prompt, x.output, x.bias, x.mask, x.logprobs);
  }

  std::deque<Array> arrays_;
  std::vector<double> numbers_;
  size_t next_ = 0;
};

template <class... Arguments>
void call(Program& program, void (Program::*method)(Arguments...), Request& request) {
  std::tuple<Arguments...> arguments{request.take<Arguments>()...};  // braces keep the order
  std::apply([&](auto&... each) { (program.*method)(each...); }, arguments);
}

void record(Program& program, Request& request) {
  const auto name = request.take<std::string>();
#define OPERATION(method) \
  if (name == #method) return call(program, &Program::method, request);
  OPERATION(embed) OPERATION(input_features) OPERATION(rotations) OPERATION(adapters)
  OPERATION(sampled_rows) OPERATION(concat) OPERATION(columns) OPERATION(add) OPERATION(scale)
  OPERATION(multiply) OPERATION(head_sums) OPERATION(activate) OPERATION(gated) OPERATION(rms_norm)
  OPERATION(head_norm) OPERATION(rope) OPERATION(linear) OPERATION(head_linear) OPERATION(experts)
  OPERATION(add_adapted) OPERATION(rope_and_store) OPERATION(store) OPERATION(top_groups)
  OPERATION(attention) OPERATION(causal_conv) OPERATION(gated_delta_rule)
  OPERATION(selective_scan)
  OPERATION(layer_norm) OPERATION(span_attention) OPERATION(screened_linear)
  throw std::invalid_argument("the driver has no operation " + name);
}

std::vector<double> run(Processor& processor, Request& request) {
  const int rows = request.take<int>(), spans = request.take<int>();
  Program program(processor, rows, spans, request.take<int>());
  for (int left = request.take<int>(); left > 0; --left) record(program, request);
  return {double(program.run(request.take<Batch>()))};
}

// For each row: its token or -1, its logprob or NaN, and the count and the pairs of the top ones.
std::vector<double> sample(Processor& processor, Request& request) {
  const auto logits = request.take<Rows>();
  const auto rows = request.take<std::vector<SamplingRow>>();
  std::vector<double> numbers;
  for (const auto& found : tercet::sample(processor, logits.data, logits.width, rows)) {
    const auto [token, logprob, top] = found.value_or(Sample{-1, {}, {}});
    numbers.insert(numbers.end(), {double(token), logprob.value_or(NAN), double(top.size())});
    for (const auto& [id, value] : top) numbers.insert(numbers.end(), {double(id), value});
  }
  return numbers;
}

}  // namespace

// With no arguments, it prints the processor's features. Otherwise: VARIANT THREADS.
int main(int count, char** arguments) {
  if (count == 1) {
    for (const std::string& feature : processor_features()) puts(feature.c_str());
    return 0;
  }
  Processor processor(arguments[1], atoi(arguments[2]));
  while (true) {
    Request request;
    const bool samples = request.take<std::string>() == "sample";
    request.reply(samples ? sample(processor, request) : run(processor, request));
  }
}
