// Compiled once for each instruction set, which VARIANT names.
//
// Every function that it includes has internal linkage, and none uses standard library templates.
// Otherwise the linker could keep the AVX-512 copy of a function for every variant.
#include "attention.h"
#include "linear.h"
#include "rows.h"

namespace tercet::VARIANT {

const Kernels kernels = {
    kLinear<Bfloat16Format>, kLinear<QuantizedFormat<8>>, kLinear<QuantizedFormat<4>>,
    add, rms_norm, gated_silu, rope_and_store, attention,
    all_finite, maximum, exponentiate, tally_at_least,
};

}  // namespace tercet::VARIANT
