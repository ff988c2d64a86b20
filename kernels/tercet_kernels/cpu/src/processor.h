// The cores that a back end uses, and the instruction set that it uses on them.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"
#include "pool.h"

namespace tercet {

// Those that were built and that this machine can run, fastest first.
std::vector<std::string> variants();

struct Processor {
  Processor(const std::string& variant, int threads);

  const Kernels& kernels;
  Pool pool;
};

// Checks what Python passes in, since a wrong size here would be a wild write.
void require(bool condition, const char* message);

}  // namespace tercet
