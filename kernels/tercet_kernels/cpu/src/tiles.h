// AMX's tile instructions. They are inline assembly, because GCC's intrinsics do not tell it which
// memory they read, and take no template argument as a tile's number.
#pragma once

#include "simd.h"

namespace tercet {
namespace {

constexpr int kMaxTileHeight = 16;  // a tile's rows, each of at most 16 words

// The eight tiles are four of sums, two of activations and two of weights.
constexpr int kLeftTile = 4, kRightTile = 6;

// Configures this thread's tiles, for one task. Nothing is assumed of them between tasks, because
// other libraries configure them too.
class TileScope {
 public:
  // A product takes `height` rows, `depth` words along K, and one strip.
  INLINE TileScope(int height, int depth) {
    struct alignas(64) {
      uint8_t palette = 1, start_row = 0, reserved[14] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    for (int tile = 0; tile < 8; ++tile) {
      config.rows[tile] = tile < kRightTile ? height : depth;
      config.row_bytes[tile] = 4 * (kLeftTile <= tile && tile < kRightTile ? depth : kStrip);
    }
    asm volatile("ldtilecfg %0" : : "m"(config));
  }

  // Or each context switch would save 8 KB of tiles.
  INLINE ~TileScope() { asm volatile("tilerelease"); }
};

template <int Tile>
INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

// Strides are in bytes.
template <int Tile>
INLINE void load_tile(const void* first, ptrdiff_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(first), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
INLINE void store_tile(void* first, ptrdiff_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(first), "r"(stride), "i"(Tile) : "memory");
}

template <int Sums, int Left, int Right>
INLINE void add_bfloat16_products() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
}

// The left-hand bytes are signed, and the right-hand ones unsigned.
template <int Sums, int Left, int Right>
INLINE void add_int8_products() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
}

template <int Value>
struct Constant {
  static constexpr int value = Value;
};

// Calls body(Constant<0>), body(Constant<1>) and so on, since an instruction names its tiles.
template <int Count, class Body>
INLINE void repeat(Body body) {
  if constexpr (Count > 1) repeat<Count - 1>(body);
  body(Constant<Count - 1>{});
}

}  // namespace
}  // namespace tercet
