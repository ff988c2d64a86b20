// Matmul with weights of 2 to 8 bits and int8 activations. Each group's dot product is exact.
#pragma once

#include "grids.h"

namespace tercet {
namespace {

typedef int8_t SignedBytes __attribute__((vector_size(kLanes)));

// Four activations, as `dot_add` takes them.
#if defined(VARIANT_neon)
// An instruction picks its own lane, so one load serves four.
struct Quad {
  int8x16_t among;
  int lane;
};

INLINE Quad load_quad(const int8_t* x, int index) {
  return {vld1q_s8(x + index / 4 * 16), index % 4};
}
#else
INLINE Bits load_quad(const int8_t* x, int index) {
  uint32_t quad;
  memcpy(&quad, x + 4 * index, sizeof quad);
  return Bits{} + quad;
}
#endif

#if defined(__AVX512VNNI__)

using Dots = Ints;
constexpr bool kWideDots = true;

// Adds four uint8 x int8 products to each lane's sum. This is inline assembly because, with the
// intrinsic, GCC reorders a tile's accumulators until they spill to memory.
INLINE Dots dot_add(Bits weights, Bits operands, Dots sums) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(operands));
  return sums;
}

INLINE Ints dot_total(Dots sums) { return sums; }

#elif defined(VARIANT_neon)

using Dots = Ints;
constexpr bool kWideDots = true;

// Inline assembly, for the same reason.
INLINE Dots dot_add(Bits weights, Quad quad, Dots sums) {
#define SDOT(lane) \
  asm volatile("sdot %0.4s, %1.16b, %2.4b[" #lane "]" : "+w"(sums) : "w"(weights), "w"(quad.among))
  if (quad.lane == 0) SDOT(0);
  if (quad.lane == 1) SDOT(1);
  if (quad.lane == 2) SDOT(2);
  if (quad.lane == 3) SDOT(3);
#undef SDOT
  return sums;
}

INLINE Ints dot_total(Dots sums) { return sums; }

#else

// Without VNNI, a lane is two 16-bit sums. They may wrap around on the way, but end in range if the
// weights have 5 bits, 6 in runs of 16, or 7 in runs of 8. Wider ones are left to wide_integers.h.
using Dots = ShortBits;
constexpr bool kWideDots = false;

INLINE Dots dot_add(Bits weights, Bits operands, Dots sums) {
#ifdef VARIANT_portable
  const auto even = (Shorts)(operands << 8), odd = (Shorts)operands;
  const auto low = (Dots)(weights & 0x00ff00ff), high = (Dots)(weights >> 8 & 0x00ff00ff);
  return sums + low * (Dots)(even >> 8) + high * (Dots)(odd >> 8);
#else
  Dots pairs;
  asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
           : "+v"(sums), "=v"(pairs) : "v"(weights), "v"(operands));
  return sums;
#endif
}

INLINE Ints dot_total(Dots sums) { return dot_add_shorts((Bits)sums, Bits{} + 0x00010001, Ints{}); }

#endif

// Keeps each lane's lowest byte.
INLINE void store_bytes(int8_t* out, Floats v) {
#if defined(VARIANT_avx2)  // GCC would take the lanes out one by one
  const __m256i bytes = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
  const __m256i joined = _mm256_permutevar8x32_epi32(bytes, _mm256_set1_epi64x(4L << 32));
  memcpy(out, &joined, kLanes);
#else
  const auto bytes = __builtin_convertvector((Ints)v, SignedBytes);
  memcpy(out, &bytes, kLanes);
#endif
}

// Where a lane's sum must start, for it to end as if `center` had been taken from every code.
// `totals` has sums of the activations, each in a lane that is congruent to their indexes modulo 4.
INLINE uint32_t starting_sum(Floats totals, int center) {
  if (kWideDots) return -center * int(sum_of(totals));
  const Ints is_second = (lane_numbers() & 2) != 0;
  const uint32_t first = -center * int(sum_of(select(is_second, Floats{}, totals)));
  const uint32_t second = -center * int(sum_of(select(is_second, totals, Floats{})));
  return (first & 0xffff) | second << 16;
}

// The same, for a run of 8 in 16-bit sums.
INLINE uint32_t starting_sum(const int8_t* x, int center) {
  const uint32_t first = -center * (x[0] + x[1] + x[4] + x[5]);
  return (first & 0xffff) | uint32_t(-center * (x[2] + x[3] + x[6] + x[7])) << 16;
}

INLINE float absmax_of(const float* group) {
  Ints maxima{};  // compared as integers, so that NaN wins and reaches the scale
  UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    const Ints magnitude = (Ints)load(group + i) & 0x7fffffff;
    maxima = magnitude > maxima ? magnitude : maxima;
  }
  return fold((Floats)maxima, [](Floats a, Floats b) { return (Ints)a > (Ints)b ? a : b; });
}

// A group of activations, quantized to int8. It has its own scale, so an outlier affects only 32.
// `Parts` is how many scales the weights have for the group, and `Runs` how many sums they need.
template <int Parts, int Runs>
struct QuantizedGroup {
  static constexpr int kParts = Parts, kRuns = Runs;
  int8_t values[kGroup];
  uint32_t starting_sums[Runs];
  float scale, sums[Parts];

  // Replaces x with what the rounding has lost, and returns its largest magnitude before that.
  INLINE float quantize(float* x, int center, float unit) {
    const float absmax = absmax_of(x);
    const float inverse = absmax > 1e-30f ? 127 / absmax : 0;
    Floats totals[Parts] = {};
    UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      const Floats value = load(x + i) * inverse + kRounder - kRounder;
      store_bytes(values + i, value + kRounder);
      totals[i * Parts / kGroup] += value;
      store(x + i, load(x + i) - value * (absmax / 127));
    }
    scale = absmax / 127 * unit;
    UNROLL for (int part = 0; part < Parts; ++part) sums[part] = sum_of(totals[part]) * scale;
    if (!(absmax < kInfinity)) center = 0, memset(totals, 0, sizeof totals);  // NaN is no integer
    UNROLL for (int run = 0; run < Runs; ++run)
      starting_sums[run] = Runs == Parts ? starting_sum(totals[run % Parts], center)
                                         : starting_sum(values + run * kGroup / Runs, center);
    return absmax;
  }
};

// One row's slice. A few groups have outliers, and cause most of the rounding error. For those,
// the error is quantized in turn and multiplied too, which gives them about 15 bits.
template <class Quantized>
struct QuantizedSlice {
  using Group = Quantized;
  static constexpr int kGroups = kSlice / kGroup;
  unsigned outliers;  // a bit for each group
  Group groups[kGroups], residuals[kGroups];
};

// A tile's width, in vectors. On ARM, more than a strip leaves no registers to unpack codes in.
template <class Input>
constexpr int dot_vectors(int rows, int columns) {
  if (Input::Group::kRuns > Input::Group::kParts) return lesser(rows > 1 ? 2 : 4, columns / kLanes);
  return tile_vectors(rows, kLanes == 4 && kWideDots ? kStrip : columns);
}

// Adds one group's products, or its residual's, to a tile of sums.
// `before_quad(index)` is called between them, to prefetch.
template <class Reader, int Rows, int Vectors, bool Residual = false, class Input, class Hook>
INLINE void add_tile(const Input* left, Strips strips, const SliceScales& scales, int group,
                     int column, float (*sums)[kPanel], Hook before_quad) {
  constexpr int kParts = Input::Group::kParts, kRuns = Input::Group::kRuns, kRun = kQuads / kRuns;
  auto x = [&](int row) -> const auto& {
    return Residual ? left[row].residuals[group] : left[row].groups[group];
  };
  const uint32_t* starts[Vectors];
  UNROLL for (int v = 0; v < Vectors; ++v)
    starts[v] = strips.at(column) + v * kLanes / kStrip * strips.stride + v * kLanes % kStrip +
                group * Reader::kWords * kStrip;

  UNROLL for (int part = 0; part < kParts; ++part) {
    Dots dots[Rows][Vectors];
    auto start_run = [&](int run) __attribute__((always_inline)) {
      UNROLL for (int r = 0; r < Rows; ++r)
        UNROLL for (int v = 0; v < Vectors; ++v) dots[r][v] = (Dots)(Bits{} + x(r).starting_sums[run]);
    };
    start_run(part * kRuns / kParts);
    Ints earlier[Rows][Vectors] = {};  // the sums of the part's earlier runs

    UNROLL for (int index = part * kQuads / kParts; index < (part + 1) * kQuads / kParts; ++index) {
      if (kRuns > kParts && index % kRun == 0 && index > part * kQuads / kParts) {
        UNROLL for (int r = 0; r < Rows; ++r)
          UNROLL for (int v = 0; v < Vectors; ++v) earlier[r][v] += dot_total(dots[r][v]);
        start_run(index / kRun);
      }
      before_quad(index);
      if (kLanes == 4 && index == kQuads / 2) forget_loads();  // ARM would spill
      Bits codes[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) codes[v] = Reader::quad(starts[v], index);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const auto quad = load_quad(x(r).values, index);
        UNROLL for (int v = 0; v < Vectors; ++v) dots[r][v] = dot_add(codes[v], quad, dots[r][v]);
      }
    }

    auto add_scaled = [&](bool with_offsets) __attribute__((always_inline)) {
      asm volatile("" ::: "memory");  // or GCC keeps a second copy of the sums, on the stack
      Floats scale[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v)
        scale[v] = load(scales.scales[group * kParts + part] + column + v * kLanes);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats x_scale = splat(x(r).scale), x_sum = splat(x(r).sums[part]);
        UNROLL for (int v = 0; v < Vectors; ++v) {
          const int at = column + v * kLanes;
          const Ints dot = earlier[r][v] + dot_total(dots[r][v]);
          Floats sum = fma(to_floats(dot), scale[v] * x_scale, load(sums[r] + at));
          if (with_offsets) sum = fma(load(scales.offsets[group * kParts + part] + at), x_sum, sum);
          store(sums[r] + at, sum);
        }
      }
    };
    scales.has_offsets ? add_scaled(true) : add_scaled(false);
  }
}

// For one or two rows, which wait for memory. Codes are unpacked in registers as they are read.
template <class Reader, int Columns, int Rows, class Input>
NOINLINE void add_few_rows(const Input* left, const WeightSlice& slice, const SliceScales& scales,
                           float (*sums)[kPanel]) {
  constexpr int vectors = dot_vectors<Input>(Rows, Columns);
  constexpr int words = Reader::kWords, kWordsAhead = 32;
  const Strips strips = slice.strips;
  for (int group = 0; group * kGroup < slice.inputs; ++group) {
    for (int column = 0; column < Columns; column += vectors * kLanes) {
      add_tile<Reader, Rows, vectors>(left, strips, scales, group, column, sums, [&](int quad) {
        const int word = quad * words / kQuads;  // at an even rate: a burst would stall
        if (column == 0 && (quad + 1) * words / kQuads > word)
          strips.prefetch(kWordsAhead + group * words + word, 1);
      });
    }
  }
}

// For up to `Rows` rows, and codes in `bytes`. It prefetches `share` words before each group.
template <int Columns, int Rows, class Input>
NOINLINE void add_rows(int rows, const Input* left, const WeightSlice& slice, Strips bytes,
                       const SliceScales& scales, int first_word, int share,
                       float (*sums)[kPanel]) {
  if constexpr (Rows > 1) {
    if (rows < Rows)
      return add_rows<Columns, Rows - 1>(rows, left, slice, bytes, scales, first_word, share, sums);
  }
  constexpr int vectors = dot_vectors<Input>(Rows, Columns);
  for (int group = 0; group * kGroup < slice.inputs; ++group) {
    slice.strips.prefetch(first_word + group * share, share);
    for (int column = 0; column < Columns; column += vectors * kLanes)
      add_tile<ByteCodes, Rows, vectors>(left, bytes, scales, group, column, sums,
                                                   [](int) {});
  }
}

template <class Reader, int Columns, class Input>
NOINLINE void add_residuals(const Input& left, Strips strips, const SliceScales& scales,
                            float (*sums)[kPanel]) {
  constexpr int vectors = dot_vectors<Input>(1, Columns);
  for (unsigned rest = left.outliers; rest; rest &= rest - 1)
    for (int column = 0; column < Columns; column += vectors * kLanes)
      add_tile<Reader, 1, vectors, true>(&left, strips, scales, __builtin_ctz(rest), column, sums,
                                         [](int) {});
}

template <Format F>
struct IntegerWeights {
  using Stored = Codes<F>;
  static constexpr int kGroups = kSlice / kGroup, kInputBits = 7;
  // With 32 registers, four rows are as fast as six, and divide a batch better.
  static constexpr bool kHasShortRuns = Stored::kCenter == 64 && !kWideDots;
  static constexpr int kRows = kRegisters == 32 ? 4 : kHasShortRuns ? 3 : kTileRows;

  static constexpr int kParts = kGroup / group_of(F);
  using Input = QuantizedSlice<QuantizedGroup<kParts, kHasShortRuns ? 4 : kParts>>;

  // A group counts as having an outlier if its squared error would be this many times the mean.
  static INLINE float outlier_bound(const float* x, int width) {
    constexpr float kRatio = 3;
    float squares = 0;
    for (int at = 0; at + kGroup <= width; at += kGroup) {
      const float absmax = absmax_of(x + at);
      squares += absmax * absmax;
    }
    return width < kGroup ? kInfinity : __builtin_sqrtf(kRatio * squares / (width / kGroup));
  }

  static INLINE void convert(const float* x, float bound, Input& out) {
    out.outliers = 0;
    for (int group = 0; group < kGroups; ++group) {
      float rest[kGroup];
      memcpy(rest, x + group * kGroup, sizeof rest);
      if (out.groups[group].quantize(rest, Stored::kBias, Stored::kUnit) > bound) {
        out.residuals[group].quantize(rest, Stored::kBias, Stored::kUnit);
        out.outliers |= 1 << group;
      }
    }
  }

  static INLINE void add_matmul(int rows, const Input* left, const WeightSlice& slice,
                                float (*sums)[kPanel]) {
    slice.columns == kPanel ? add_columns<kPanel>(rows, left, slice, sums)
                            : add_columns<kStrip>(rows, left, slice, sums);
  }

  template <int Columns>
  static INLINE void add_columns(int rows, const Input* left, const WeightSlice& slice,
                                 float (*sums)[kPanel]) {
    SliceScales scales;
    scales.read(slice, group_of(F), Stored::kCenter);
    if constexpr (!has_grid(F)) {  // a grid's lookups need the registers
      if (rows <= 2) {
        rows == 1 ? add_few_rows<Stored, Columns, 1>(left, slice, scales, sums)
                  : add_few_rows<Stored, Columns, 2>(left, slice, scales, sums);
        for (int row = 0; row < rows; ++row)
          if (left[row].outliers)
            add_residuals<Stored, Columns>(left[row], slice.strips, scales, sums + row);
        return;
      }
    }
    UnpackedSlice<kSlice / 4> unpacked;
    const Strips bytes = Stored::in_bytes(slice, unpacked);
    const int tiles = ceil_div(rows, kRows), share = ceil_div(Stored::kWords, tiles);
    for_tiles(rows, tiles, [&](int tile, int first, int height) {
      const int done = tile * share;
      add_rows<Columns, kRows>(height, left + first, slice, bytes, scales,
                               (Stored::kWords + done) * kGroups, done < Stored::kWords ? share : 0,
                               sums + first);
      for (int row = first; row < first + height; ++row)
        if (left[row].outliers)
          add_residuals<ByteCodes, Columns>(left[row], bytes, scales, sums + row);
    });
  }

  static INLINE void read(const WeightSlice& slice, int column, float* out) {
    SliceScales scales;
    scales.read(slice, group_of(F), Stored::kCenter);
    UnpackedSlice<kSlice / 4> unpacked;
    const uint32_t* quads = Stored::in_bytes(slice, unpacked).at(column);
    for (int i = 0; i < slice.inputs; ++i) {
      const int code = (quads[i / 4 * kStrip] ^ Stored::kFlip) >> i % 4 * 8 & 0xff;
      out[i] = (code - Stored::kCenter) * Stored::kUnit * scales.scales[i / group_of(F)][column];
      if (scales.has_offsets) out[i] += scales.offsets[i / group_of(F)][column];
    }
  }
};

}  // namespace
}  // namespace tercet
