// The part of a weight that a tile of rows is multiplied by in one call.
#pragma once

#include "simd.h"

namespace tercet {
namespace {

// Up to kSlice inputs of one panel. Reading it prefetches later weights at an even rate.
struct WeightSlice {
  const uint32_t* words;  // of the first strip
  ptrdiff_t strip_stride;
  const GroupScales* groups;
  int inputs;
  // Reading word w of a strip prefetches the word at `prefetch_base + w * prefetch_step`.
  ptrdiff_t prefetch_base, prefetch_step;

  INLINE const uint32_t* at(unsigned column) const {
    return words + column / kStrip * strip_stride + column % kStrip;
  }
  INLINE void prefetch(const uint32_t* start, ptrdiff_t word) const {
    prefetch_line(start + prefetch_base + word * prefetch_step);
  }
};

}  // namespace
}  // namespace tercet
