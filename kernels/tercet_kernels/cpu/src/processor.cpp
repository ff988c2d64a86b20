#include "processor.h"

#include <stdexcept>
#include <utility>

namespace tercet {
namespace {

std::vector<std::pair<std::string, const Kernels*>> usable() {
  std::vector<std::pair<std::string, const Kernels*>> found;
#ifdef HAVE_avx512
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
#ifdef HAVE_avx512bf16
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bf16"))
      found.emplace_back("avx512bf16", &avx512bf16::kernels);
#endif
#ifdef HAVE_avx512vnni
    if (__builtin_cpu_supports("avx512vnni"))
      found.emplace_back("avx512vnni", &avx512vnni::kernels);
#endif
    found.emplace_back("avx512", &avx512::kernels);
  }
#endif
#ifdef HAVE_avx2
  // Every processor with these two also has F16C, which older compilers cannot test for.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    found.emplace_back("avx2", &avx2::kernels);
#endif
  found.emplace_back("portable", &portable::kernels);
  return found;
}

const Kernels& kernels_of(const std::string& variant) {
  for (const auto& [name, kernels] : usable())
    if (name == variant) return *kernels;
  throw std::invalid_argument("this machine cannot run " + variant);
}

}  // namespace

std::vector<std::string> variants() {
  std::vector<std::string> names;
  for (const auto& entry : usable()) names.push_back(entry.first);
  return names;
}

Processor::Processor(const std::string& variant, int threads)
    : kernels(kernels_of(variant)), pool(threads > 1 ? threads : 1) {
  with_room(scratch, pool.threads() * kScratchBytes);
}

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace tercet
