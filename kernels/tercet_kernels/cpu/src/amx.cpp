// The amx variant: avx512vnni, with its linear layers on AMX tiles. See variant.cpp for the rules.
//
// A strip of a packed weight is already laid out as a right-hand tile.
#include "linear.h"
#include "tiles.h"
#include "variants.h"

namespace tercet {
namespace {

// All tiles have one configuration, so a task's rows are divided into tiles of one height.
constexpr int tile_count(int rows) { return ceil_div(rows, kMaxTileHeight); }
constexpr int tile_height(int rows) { return ceil_div(rows, tile_count(rows)); }

// The last tile's spare rows add to sums that are never read. Those sums must exist.
static_assert(kLinearRows % kMaxTileHeight == 0);

// One slice of a task's activations. If they do not fill the last tile, that is a padded copy.
template <class Input>
struct LeftTiles {
  const Input* left;
  int count, height, whole;
  alignas(64) Input last[kMaxTileHeight];

  INLINE LeftTiles(const Input* first, int rows)
      : left(first), count(tile_count(rows)), height(tile_height(rows)), whole(rows / height) {
    if (const int rest = rows % height) {
      memcpy(last, left + whole * height, rest * sizeof(Input));
      memset(last + rest, 0, (height - rest) * sizeof(Input));
    }
  }

  INLINE const Input* operator[](int tile) const {
    return tile < whole ? left + tile * height : last;
  }
};

// Prefetches the next slice's `words` over this many steps, so that memory is always being read.
class Prefetcher {
 public:
  INLINE Prefetcher(Strips strips, int words, int steps)
      : strips_(strips), next_(words), end_(2 * words), share_(ceil_div(words, steps)) {}

  INLINE void step() {
    strips_.prefetch(next_, lesser(share_, end_ - next_));
    next_ += share_;
  }

 private:
  Strips strips_;
  int next_, end_, share_;
};

struct TileMath {
  using Left = uint16_t;
  static constexpr int kPerWord = 2;

  static INLINE void store_left(Left* out, Floats v) {
    const auto halves = __builtin_convertvector(to_bfloat16(v), Halves);
    memcpy(out, &halves, sizeof halves);
  }
};

// Tiles sum in an order of their own, so these take them even for one row.
struct Bfloat16Tiles : FloatWeights<TileMath> {
  static constexpr int kDepth = 16, kSteps = kSlice / 2 / kDepth;

  // For `Height` tiles of rows from `tile`, and `Width` strips.
  template <int Height, int Width>
  static INLINE void multiply_block(const LeftTiles<Input>& left, int tile, Strips right, int inputs,
                                    float* sums, bool accumulate, Prefetcher& prefetcher) {
    constexpr int kStride = kPanel * sizeof(float);
    auto sums_of = [&](int index) {
      return sums + index / Width * left.height * kPanel + index % Width * kStrip;
    };
    repeat<Height * Width>([&](auto index) {
      constexpr int kSums = decltype(index)::value;
      accumulate ? load_tile<kSums>(sums_of(kSums), kStride) : zero_tile<kSums>();
    });
    for (int word = 0; 2 * word < inputs; word += kDepth) {
      prefetcher.step();
      repeat<Height * Width>([&](auto index) {
        constexpr int kSums = decltype(index)::value, kRow = kSums / Width, kColumn = kSums % Width;
        constexpr int kLeft = kLeftTile + kRow, kRight = kRightTile + kColumn % 2;
        if (kColumn == 0) load_tile<kLeft>(left[tile + kRow]->operands + 2 * word, sizeof(Input));
        if (kRow == 0) load_tile<kRight>(right.at(kColumn * kStrip) + word * kStrip, 4 * kStrip);
        add_bfloat16_products<kSums, kLeft, kRight>();
      });
    }
    repeat<Height * Width>([&](auto index) {
      store_tile<decltype(index)::value>(sums_of(decltype(index)::value), kStride);
    });
  }

  // For this tile of rows and the next, if there is one. `right` is padded to whole tiles.
  static NOINLINE void multiply_pair(const LeftTiles<Input>& left, int tile, Strips right,
                                     const WeightSlice& slice, float* sums, bool accumulate,
                                     Prefetcher& prefetcher) {
    const bool is_pair = tile + 1 < left.count;
    if (slice.columns == kStrip) {
      is_pair ? multiply_block<2, 1>(left, tile, right, slice.inputs, sums, accumulate, prefetcher)
              : multiply_block<1, 1>(left, tile, right, slice.inputs, sums, accumulate, prefetcher);
    } else if (is_pair) {
      for (int column = 0; column < kPanel; column += 2 * kStrip)
        multiply_block<2, 2>(left, tile, {right.at(column), right.stride}, slice.inputs,
                             sums + column, accumulate, prefetcher);
    } else {
      multiply_block<1, kStrips>(left, tile, right, slice.inputs, sums, accumulate, prefetcher);
    }
  }

  static INLINE int steps_of(int tiles, int columns) {
    return kSteps * (columns == kPanel ? tiles : ceil_div(tiles, 2));
  }

  static INLINE void add_matmul(int rows, const Input* first, const WeightSlice& slice,
                                float (*sums)[kPanel]) {
    // After a strip's last word comes another panel, which may hold NaN, or the end of memory.
    UnpackedSlice<kSlice / 2> padded;
    const int words = ceil_div(slice.inputs, 2), missing = -words & (kDepth - 1);
    for (int column = 0; missing && column < slice.columns; column += kStrip) {
      memcpy(padded.at(column, 0), slice.strips.at(column), words * kStrip * sizeof(Pair));
      memset(padded.at(column, words), 0, missing * kStrip * sizeof(Pair));
    }
    const Strips right = missing ? padded.strips() : slice.strips;
    const LeftTiles<Input> left(first, rows);
    Prefetcher prefetcher(slice.strips, kSlice / 2, steps_of(left.count, slice.columns));
    for (int tile = 0; tile < left.count; tile += 2)
      multiply_pair(left, tile, right, slice, sums[tile * left.height], true, prefetcher);
  }
};

template <Format F>
struct CompressedTiles : Bfloat16Tiles {
  static INLINE void add_matmul(int rows, const Input* first, const WeightSlice& slice,
                                float (*sums)[kPanel]) {
    constexpr int kSliceWords = word_count(kSlice, F);
    const LeftTiles<Input> left(first, rows);
    // One tile of rows is so quick that the expanding does all the prefetching.
    const bool is_short = left.count == 1;
    ExpandedSlice expanded;
    const auto ahead = Lookahead::share(slice.strips, kSliceWords, 0, is_short, 1, 2 * kOctets);
    expand_slice<F>(slice, ahead, expanded);
    const int words = ceil_div(slice.inputs, kOctet) * kOctet / 2, missing = -words & (kDepth - 1);
    for (int column = 0; missing && column < slice.columns; column += kStrip)
      memset(expanded.at(column, words), 0, missing * kStrip * sizeof(Pair));
    Prefetcher prefetcher(slice.strips, is_short ? 0 : kSliceWords,
                          steps_of(left.count, slice.columns));
    for (int tile = 0, row = 0; row < rows; tile += 2, row += 2 * left.height) {
      if constexpr (CompressedWeights<F>::kScaled) {
        alignas(64) float products[2 * kMaxTileHeight][kPanel];
        multiply_pair(left, tile, expanded.strips(), slice, *products, false, prefetcher);
        add_scaled_products(lesser(2 * left.height, rows - row), slice, products, sums + row);
      } else {
        multiply_pair(left, tile, expanded.strips(), slice, sums[row], true, prefetcher);
      }
    }
  }
};

// Each scale ends a sum, so a product is only one group deep. The sums are exact, and are scaled as
// in `add_tile` and in its order, so the results are those of avx512vnni, bit for bit.
template <Format F>
struct IntegerTiles {
  using Stored = Codes<F>;
  using Input = typename IntegerWeights<F>::Input;
  using PartDots = uint32_t[kMaxTileHeight][kPanel];
  static constexpr int kParts = Input::Group::kParts, kDepth = kQuads / kParts;

  // A part is the inputs that share a weight's scale.
  template <int Columns>
  static INLINE void multiply(const Input* left, Strips bytes, int part, PartDots dots) {
    load_tile<kLeftTile>(left->groups[part / kParts].values + part % kParts * 4 * kDepth,
                         sizeof(Input));
    repeat<Columns / kStrip>([&](auto strip) {
      constexpr int kSums = decltype(strip)::value, kRight = kRightTile + kSums % 2;
      zero_tile<kSums>();
      load_tile<kRight>(bytes.at(kSums * kStrip) + part * kDepth * kStrip, 4 * kStrip);
      add_int8_products<kSums, kLeftTile, kRight>();
    });
    repeat<Columns / kStrip>([&](auto strip) {
      constexpr int kSums = decltype(strip)::value;
      store_tile<kSums>(*dots + kSums * kStrip, sizeof *dots);
    });
  }

  template <int Columns, bool WithOffsets>
  static INLINE void add_scaled(int rows, const Input* left, const SliceScales& scales, int part,
                                const PartDots dots, float (*sums)[kPanel]) {
    constexpr int kVectors = Columns / kLanes;
    Floats scale[kVectors], offset[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      scale[v] = load(scales.scales[part] + v * kLanes);
      offset[v] = WithOffsets ? load(scales.offsets[part] + v * kLanes) : Floats{};
    }
    for (int row = 0; row < rows; ++row) {
      const auto& x = left[row].groups[part / kParts];
      const Bits start = Bits{} + x.starting_sums[part % kParts];
      const Floats x_scale = splat(x.scale), x_sum = splat(x.sums[part % kParts]);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Ints dot = (Ints)(load_bits(dots[row] + v * kLanes) + start);
        Floats sum = fma(to_floats(dot), scale[v] * x_scale, load(sums[row] + v * kLanes));
        if (WithOffsets) sum = fma(offset[v], x_sum, sum);
        store(sums[row] + v * kLanes, sum);
      }
    }
  }

  template <int Columns>
  static INLINE void add_columns(int rows, const Input* first, const WeightSlice& slice,
                                 float (*sums)[kPanel]) {
    SliceScales scales;
    scales.read(slice, group_of(F), Stored::kCenter);
    UnpackedSlice<kSlice / 4> unpacked;
    const Strips bytes = Stored::in_bytes(slice, unpacked);
    const LeftTiles<Input> left(first, rows);
    const int parts = ceil_div(slice.inputs, kGroup) * kParts;
    Prefetcher prefetcher(slice.strips, word_count(kSlice, F), left.count * parts);
    for (int tile = 0, row = 0; row < rows; ++tile, row += left.height) {
      const int height = lesser(left.height, rows - row);
      // The tiles work one part ahead, so that the vectors need not wait for their stores.
      alignas(64) PartDots dots[2];
      multiply<Columns>(left[tile], bytes, 0, dots[0]);
      for (int part = 0; part < parts; ++part) {
        prefetcher.step();
        if (part + 1 < parts) multiply<Columns>(left[tile], bytes, part + 1, dots[1 - part % 2]);
        scales.has_offsets
            ? add_scaled<Columns, true>(height, left[tile], scales, part, dots[part % 2], sums + row)
            : add_scaled<Columns, false>(height, left[tile], scales, part, dots[part % 2],
                                         sums + row);
      }
      for (int r = row; r < row + height; ++r)
        if (first[r].outliers) add_residuals<ByteCodes, Columns>(first[r], bytes, scales, sums + r);
    }
  }

  static INLINE void add_matmul(int rows, const Input* left, const WeightSlice& slice,
                                float (*sums)[kPanel]) {
    slice.columns == kPanel ? add_columns<kPanel>(rows, left, slice, sums)
                            : add_columns<kStrip>(rows, left, slice, sums);
  }
};

template <class Weights>
void tile_linear(const Matrix& matrix, int first, int columns, const PackedInput& x, int first_row,
                 int rows, float* out, int out_stride) {
  const TileScope scope(tile_height(rows), Weights::kDepth);
  linear<Weights>(matrix, first, columns, x, first_row, rows, out, out_stride);
}

// Fewer rows than fill a tile wait mostly for memory, and gain too little to pay for its stores.
template <Format F>
void integer_linear(const Matrix& matrix, int first, int columns, const PackedInput& x,
                    int first_row, int rows, float* out, int out_stride) {
  const auto chosen = rows < kMaxTileHeight ? avx512vnni::kernels.formats[int(F)].linear
                                            : tile_linear<IntegerTiles<F>>;
  chosen(matrix, first, columns, x, first_row, rows, out, out_stride);
}

template <class Weights>
void use_float_tiles(LinearKernels& format) {
  format = {sizeof(typename Weights::Input), Weights::kInputBits, convert_row<Weights>,
            tile_linear<Weights>, format.read_row};
}

template <Format... Formats>
void use_integer_tiles(Kernels& kernels) {
  ((kernels.formats[int(Formats)].linear = integer_linear<Formats>), ...);
}

}  // namespace

Kernels amx::kernels() {
  Kernels all = avx512vnni::kernels;
  use_float_tiles<Bfloat16Tiles>(all.formats[int(Format::bfloat16)]);
  use_float_tiles<CompressedTiles<Format::compressed>>(all.formats[int(Format::compressed)]);
  use_float_tiles<CompressedTiles<Format::fp8>>(all.formats[int(Format::fp8)]);
  use_integer_tiles<Format::int2, Format::int3, Format::int4, Format::int5, Format::int6,
                    Format::int8, Format::iq2_xxs, Format::iq2_xs, Format::iq2_s, Format::iq3_xxs,
                    Format::iq3_s, Format::iq4, Format::fp4, Format::nvfp4>(all);
  return all;
}

}  // namespace tercet
