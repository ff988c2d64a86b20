// Compiled once for each instruction set, which VARIANT names.
//
// Every function that it includes has internal linkage, and none uses standard library templates.
// Otherwise the linker could keep the AVX-512 copy of a function for every variant.
#include "activations.h"
#include "attention.h"
#include "indexer.h"
#include "linear.h"
#include "recurrent.h"
#include "rows.h"
#include "span_attention.h"
#include "store.h"
#include "variants.h"

namespace tercet::VARIANT {

const Kernels kernels = {
    {kLinear<Bfloat16Weights>, kLinear<CompressedWeights<Format::fp8>>,
     kIntegers<Format::int2>, kIntegers<Format::int3>, kIntegers<Format::int4>,
     kIntegers<Format::int5>, kIntegers<Format::int6>, kIntegers<Format::int8>,
     kIntegers<Format::iq2_xxs>, kIntegers<Format::iq2_xs>, kIntegers<Format::iq2_s>,
     kIntegers<Format::iq3_xxs>, kIntegers<Format::iq3_s>,
     kIntegers<Format::iq4>, kIntegers<Format::fp4>, kIntegers<Format::nvfp4>,
     kLinear<FloatWeights<Float32Math>>, kLinear<CompressedWeights<Format::compressed>>},
    kSpanAttention<Bfloat16Math>, kSpanAttention<Float32Math>,
    add, multiply, scale, add_scaled, sum, sum_of_squares, rms_norm, layer_norm, activate, gated,
    rope, rope_and_store, store_key, attention, attend_partitions, merge_partitions, score_groups,
    causal_conv, delta_rule, all_finite, maximum, exponentiate, tally_at_least,
};

}  // namespace tercet::VARIANT
