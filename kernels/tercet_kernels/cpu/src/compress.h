// Keeps a bfloat16 matrix in 12 bits a weight, without loss.
//
// A weight's low byte is kept as it is. Its high byte, the sign and most of the exponent, is nearly
// always one of a panel's 16 commonest, and becomes a 4-bit code. The others are listed as
// exceptions, which the kernels patch in as they expand. So every sum is that of the 16-bit matrix.
//
// In a strip, an octet of inputs takes three cache lines. The first has the low bytes of four
// inputs, and the second those of the next four. The third has the first's codes in its low nibbles
// and the second's in its high ones. Each 16 bytes of a line are for four outputs: their first pair
// of inputs, and then their second, which is the order that interleaving bytes makes into pairs.
//
// FP8 is kept in the same way, as that is quicker to expand than its own subnormals. In bfloat16 its
// low bytes have a low nibble of 0, which takes the code, so there is no third line.
#pragma once

#include <vector>

#include "kernels.h"
#include "pool.h"

namespace tercet {

// Rewrites the `Matrix::words` of a bfloat16 or an E4M3 matrix in place, and returns its codebooks.
// bfloat16 shrinks by a quarter. If it would not, it is left as it is, and there are none.
std::vector<uint32_t> compress(Pool& pool, Format format, uint32_t* words, int inputs, int outputs);

}  // namespace tercet
