// What this machine's processor is, and which instructions this process may use on it.
#pragma once

#include <string>
#include <vector>

namespace tercet {

// As CPUID gives it, such as "GenuineIntel". It is empty on other architectures.
std::string processor_vendor();

// Those that some variant needs, by their names in Linux's /proc/cpuinfo. Where there are AMX
// tiles, this asks Linux to let the process use them, and lists them only if it may.
std::vector<std::string> processor_features();

}  // namespace tercet
