// Each variant's kernels. Only those that CMakeLists.txt could build are defined.
#pragma once

#include "kernels.h"

namespace tercet {

namespace portable { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx512vnni { extern const Kernels kernels; }
namespace avx512bf16 { extern const Kernels kernels; }
// A function, because a table that is filled in at load would run its code on every processor.
namespace amx { Kernels kernels(); }

}  // namespace tercet
