// Checks a variant's linear layers against plain arithmetic, in about a millisecond.
#pragma once

#include <string>

namespace tercet {

// Whether they are exact where they can be, and give a row the same result in any batch.
bool passes_self_check(const std::string& variant);

}  // namespace tercet
