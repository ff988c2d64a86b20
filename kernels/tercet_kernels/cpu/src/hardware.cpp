#include "hardware.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace tercet {

#if defined(__x86_64__)

namespace {

// Until a process has asked, its first use of a tile is fatal. The answer holds for all of its
// threads. Kernels before 5.16 refuse, as does any if a thread's signal stack has no room for tiles.
bool request_tiles() {
#if defined(__linux__)
  constexpr long kRequestPermission = 0x1023, kTileData = 18;  // old headers lack these
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace

std::string processor_vendor() {
  unsigned leaves, name[3];
  __cpuid(0, leaves, name[0], name[2], name[1]);
  return {reinterpret_cast<const char*>(name), sizeof name};
}

std::vector<std::string> processor_features() {
  std::vector<std::string> features;
  auto add = [&](const char* name, bool is_present) {
    if (is_present) features.push_back(name);
  };
  // The builtin also checks that the system saves the registers. Older compilers know few names.
  add("avx2", __builtin_cpu_supports("avx2"));
  add("fma", __builtin_cpu_supports("fma"));
  add("avx512bw", __builtin_cpu_supports("avx512bw"));
  add("avx512dq", __builtin_cpu_supports("avx512dq"));
  add("avx512vl", __builtin_cpu_supports("avx512vl"));
  auto has = [](unsigned leaf, unsigned subleaf, char in_register, int bit) {
    unsigned values[4] = {};
    __get_cpuid_count(leaf, subleaf, values, values + 1, values + 2, values + 3);
    return bool(values[in_register - 'a'] >> bit & 1);
  };
  if (!__builtin_cpu_supports("avx512f")) return features;
  add("avx512_vnni", has(7, 0, 'c', 11));
  add("avx512_bf16", has(7, 1, 'a', 5));
  if (has(7, 0, 'd', 24) && request_tiles()) {
    add("amx_bf16", has(7, 0, 'd', 22));
    add("amx_int8", has(7, 0, 'd', 25));
  }
  return features;
}

#else

std::string processor_vendor() { return {}; }

std::vector<std::string> processor_features() {
#if defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kDotProducts = 1 << 20;  // HWCAP_ASIMDDP, which old headers lack
  if (getauxval(AT_HWCAP) & kDotProducts) return {"asimddp"};
#elif defined(__aarch64__) && defined(__APPLE__)
  // macOS 11 lacks this key, but it runs on no ARM processor that lacks the instructions.
  int is_present = 1;
  size_t size = sizeof is_present;
  if (sysctlbyname("hw.optional.arm.FEAT_DotProd", &is_present, &size, nullptr, 0) || is_present)
    return {"asimddp"};
#endif
  return {};
}

#endif

}  // namespace tercet
