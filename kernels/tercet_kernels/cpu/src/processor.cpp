#include "processor.h"

#include <stdexcept>
#include <utility>

#include "variants.h"

namespace tercet {
namespace {

const std::pair<const char*, Kernels (*)()> kBuilt[] = {
#ifdef HAVE_portable
    {"portable", [] { return portable::kernels; }},
#endif
#ifdef HAVE_neon
    {"neon", [] { return neon::kernels; }},
#endif
#ifdef HAVE_avx2
    {"avx2", [] { return avx2::kernels; }},
#endif
#ifdef HAVE_avx512
    {"avx512", [] { return avx512::kernels; }},
#endif
#ifdef HAVE_avx512vnni
    {"avx512vnni", [] { return avx512vnni::kernels; }},
#endif
#ifdef HAVE_avx512bf16
    {"avx512bf16", [] { return avx512bf16::kernels; }},
#endif
#ifdef HAVE_amx
    {"amx", amx::kernels},
#endif
};

}  // namespace

std::vector<std::string> built_variants() {
  std::vector<std::string> names;
  for (const auto& entry : kBuilt) names.push_back(entry.first);
  return names;
}

Kernels kernels_of(const std::string& variant) {
  for (const auto& [name, kernels] : kBuilt)
    if (name == variant) return kernels();
  throw std::invalid_argument("the variant " + variant + " was not built");
}

Processor::Processor(const std::string& variant, int threads)
    : kernels(kernels_of(variant)), pool(threads > 1 ? threads : 1) {
  with_room(scratch, pool.threads() * kScratchBytes);
}

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace tercet
