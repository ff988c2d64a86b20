// The part of a matrix that a tile of rows is multiplied by in one go.
#pragma once

#include "simd.h"

namespace tercet {
namespace {

// Up to kSlice inputs of one panel. While it is read, it asks at an even pace for what comes later.
struct WeightSlice {
  const uint32_t* words;  // of the first strip
  ptrdiff_t strips_apart;
  const GroupScales* groups;
  int inputs;
  // When word w of a strip is read, the line `lead + w * pace` words from its start is asked for.
  ptrdiff_t lead, pace;

  INLINE const uint32_t* at(unsigned column) const {
    return words + column / kStrip * strips_apart + column % kStrip;
  }
  INLINE void prefetch(const uint32_t* start, ptrdiff_t word) const {
    prefetch_line(start + lead + word * pace);
  }
};

}  // namespace
}  // namespace tercet
