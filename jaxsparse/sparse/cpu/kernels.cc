// The kernels, compiled once for each instruction set.
//
//            few rows                               many rows
//   bitmask  ExpandProduct: a vector of inputs      BitmaskProduct and CsrProduct: each kept value
//   CSR      GatherProduct: one row                 times vectors of rows, from a transposed x
#include "product.h"
#include "rows.h"
#include "training.h"
#include "vectors.h"

namespace jaxsparse {
namespace {

constexpr int kMaxVectors = kLanes == 16 ? 4 : 8;
constexpr int kMaxExpandRows = kLanes == 8 ? 8 : 4;
constexpr Index kPrefetchBytes = 2048;
// A pass of CsrProduct reads this much of x, unless an output would have too few values in it.
constexpr Index kPassBytes = 64 << 10, kPassValues = 24;
constexpr std::uint64_t kFullTile[kTileOutputs] = {~0ull, ~0ull, ~0ull, ~0ull};

template <typename T>
constexpr bool kScaled = std::is_same_v<T, Int8>;

// Every offset passes through here, which keeps reads inside `values` whatever the arrays hold.
INLINE Index Offset(const Weight& w, Index i) { return Min(w.offsets[i], w.capacity - kSlack); }

enum Arrangement { kTransposed, kDealtFor /* plus the Dtype */ };

// Whether the scratch holds this arrangement of x already. If not, the caller must put it there.
// A thread's scratch lasts for one product, in which the address of x tells its rows apart.
bool Holds(Scratch& scratch, const Input& in, int arrangement) {
  const bool held = scratch.source == in.x && scratch.arrangement == arrangement;
  scratch.source = in.x;
  scratch.arrangement = arrangement;
  return held;
}

// Few rows.

// Copies x as [tile][row][input], padded with zeros, in the order in which Expand gives weights.
template <typename T>
void Deal(const Input& in, Scratch& scratch) {
  constexpr int kDealt = kPhases<T>;
  Vec zeros = {};
  float* to = scratch.x;
  for (Index first = 0; first < in.inputs; first += kTileInputs) {
    for (Index row = 0; row < in.rows; ++row, to += kTileInputs) {
      const float* from = in.x + row * in.inputs + first;
      float last[kTileInputs];
      if (first + kTileInputs > in.inputs) {
        for (Index i = 0; i < kTileInputs; ++i) last[i] = first + i < in.inputs ? from[i] : 0;
        from = last;
      }
      for (int run = 0; run < kTileInputs; run += kDealt * kLanes) {
        for (int lane = 0; lane < kLanes; ++lane) {
          UNROLL
          for (int phase = 0; phase < kDealt; ++phase) {
            to[run + phase * kLanes + lane] = from[run + lane * kDealt + phase] / kGain<T>;
          }
        }
      }
      for (int i = 0; i < kTileInputs; i += kLanes) zeros += Widen(from + i) * 0.f;
    }
  }
  scratch.finite = true;
  for (int lane = 0; lane < kLanes; ++lane) scratch.finite &= zeros[lane] == 0;
}

INLINE Vec Fold(Vec a, Vec b) { return Zip<0>(a, b) + Zip<1>(a, b); }

// Stores the sum of each vector's lanes, for the first `count` of the four.
INLINE void StoreSums(Vec a, Vec b, Vec c, Vec d, float* to, Index count) {
  using Four = float __attribute__((vector_size(16)));
  float lanes[kLanes];
  Store(lanes, Fold(Fold(a, c), Fold(b, d)));
  Four sums = Read<Four>(lanes);
  UNROLL
  for (int i = 4; i < kLanes; i += 4) sums += Read<Four>(lanes + i);
  if (count >= 4) return void(std::memcpy(to, &sums, sizeof sums));
  for (Index i = 0; i < count; ++i) to[i] = sums[i];
}

// Multiplies kRows rows, from `row` on, by the four outputs from `output` on. With kFull the
// masks are constants, so most of the work of expanding is compiled away.
template <typename T, int kRows, bool kFull>
void ExpandProduct(const Input& in, const Weight& w, const float* x, Index row, Index output) {
  const Index tiles = CeilDiv(in.inputs, kTileInputs), first = output / kTileOutputs * tiles;
  Vec sums[kTileOutputs][kRows] = {};
  x += row * kTileInputs;
  for (Index tile = first; tile < first + tiles; ++tile, x += in.rows * kTileInputs) {
    const T* values = static_cast<const T*>(w.values) + Offset(w, tile);
    const std::uint64_t* bits = kFull ? kFullTile : w.bits + tile * kTileOutputs;
    if (!kFull) Prefetch(bits, kPrefetchBytes / 4);
    if (kScaled<T>) Prefetch(w.scales + tile * kTileOutputs, kPrefetchBytes / 8);
    UNROLL
    for (int o = 0; o < kTileOutputs; ++o) {
      Prefetch(values, kPrefetchBytes);
      UNROLL
      for (int line = 1; line < int{sizeof(T)} / (kFull ? 1 : 2); ++line) {
        Prefetch(values, kPrefetchBytes + 64 * line);
      }
      Vec unscaled[kRows];
      Expand(values, bits + o, [&](int j, Vec weights) INLINE_LAMBDA {
        UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Vec inputs = Widen(x + r * kTileInputs + j * kLanes);
          if constexpr (!kScaled<T>) sums[o][r] += weights * inputs;
          if constexpr (kScaled<T>)
            unscaled[r] = j ? unscaled[r] + weights * inputs : weights * inputs;
        }
      });
      if constexpr (kScaled<T>) {
        const float scale = w.scales[tile * kTileOutputs + o];
        UNROLL
        for (int r = 0; r < kRows; ++r) sums[o][r] += unscaled[r] * scale;
      }
      values += Count(bits[o]);
    }
  }
  UNROLL
  for (int r = 0; r < kRows; ++r) {
    float* y = w.y + (row + r) * w.y_stride + output;
    StoreSums(sums[0][r], sums[1][r], sums[2][r], sums[3][r], y, w.outputs - output);
  }
}

// A vector of a CSR output's weights. Its values start at `first`, and `at` is whole runs or
// whole vectors further on.
template <typename T>
INLINE Vec CsrWeights(const Weight& w, Index output, Index first, Index at) {
  const Vec values = Widen(static_cast<const T*>(w.values) + at);
  if constexpr (!kScaled<T>) return values;
  const float* scales = w.scales + first / kScaleRun + output + (at - first) / kScaleRun;
  Vec by_lane;
  UNROLL
  for (int lane = 0; lane < kLanes; ++lane) by_lane[lane] = scales[lane / kScaleRun];
  return values * by_lane;
}

// Multiplies one row by outputs [begin, end).
template <typename T>
void GatherProduct(const Input& in, const Weight& w, Index begin, Index end) {
  const T* values = static_cast<const T*>(w.values);
  const std::uint16_t last = Min(in.inputs - 1, 0xffff);
  Vec lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  const auto dot = [&](Index output) INLINE_LAMBDA {
    Vec sum = {};
    if (output >= end) return sum;
    const Index first = Offset(w, output), stop = Offset(w, output + 1);
    Index at = first;
    for (; at + kLanes < stop; at += kLanes) {
      Prefetch(values + at, kPrefetchBytes);
      Prefetch(w.indices + at, kPrefetchBytes / 2);
      sum += CsrWeights<T>(w, output, first, at) * Gather(in.x, w.indices + at, last);
    }
    // The last vector runs on into the next output's values.
    const Vec rest = CsrWeights<T>(w, output, first, at) * Gather(in.x, w.indices + at, last);
    return sum + (lanes < float(stop - at) ? rest : Vec{});
  };
  for (Index output = begin; output < end; output += 4) {
    const Vec sums[] = {dot(output), dot(output + 1), dot(output + 2), dot(output + 3)};
    StoreSums(sums[0], sums[1], sums[2], sums[3], w.y + output, end - output);
  }
}

// Many rows.

// Up to 64 values as floats. Those of another type are converted into `buffer`.
template <typename T>
INLINE const float* AsFloats(const T* values, Index count, float scale, float* buffer) {
  if constexpr (std::is_same_v<T, float>) return values;
  for (Index i = 0; i < count; i += kLanes) {
    Store(buffer + i, kScaled<T> ? Widen(values + i) * scale : Widen(values + i));
  }
  return buffer;
}

// Takes 64 inputs at a time through all the outputs, so that their rows stay in the L1 cache.
template <typename T, int kVectors>
void BitmaskProduct(const Input& in, const Weight& w, Index begin, Index end, Scratch& scratch) {
  constexpr Index kWidth = kVectors * kLanes;
  const Index columns = CeilDiv(in.inputs, kTileInputs),
              groups = CeilDiv(end - begin, kTileOutputs);
  const Index first = begin / kTileOutputs * columns;
  const T* all = static_cast<const T*>(w.values);
  std::memset(scratch.sums, 0, groups * kTileOutputs * kWidth * sizeof(float));
  for (Index column = 0; column < columns; ++column) {
    const float* x = Opaque(scratch.x + column * kTileInputs * kWidth);
    float* to = scratch.sums;
    for (Index group = 0; group < groups; ++group) {
      // The tiles of a column lie far apart, so the CPU would not foresee them.
      const Index tile = first + group * columns + column;
      const Index next = group + 1 < groups ? tile + columns : first + Min(column + 1, columns - 1);
      const T *values = all + Offset(w, tile), *next_values = all + Offset(w, next);
      Prefetch(w.offsets + next, columns * sizeof *w.offsets);
      Prefetch(w.bits + next * kTileOutputs, 0);
      if (kScaled<T>) Prefetch(w.scales + next * kTileOutputs, 0);
      for (int o = 0; o < kTileOutputs; ++o, to += kWidth) {
        std::uint64_t bits = w.bits[tile * kTileOutputs + o];
        Prefetch(next_values, 0);
        Prefetch(next_values, 64);
        next_values += Count(bits);  // A guess, but close enough.
        float buffer[kTileInputs];
        const float scale = kScaled<T> ? w.scales[tile * kTileOutputs + o] : 1;
        const float* kept = AsFloats(values, Count(bits), scale, buffer);
        values += Count(bits);
        Sums<kVectors> sums(to);
        for (; bits; kept += sums.kSets) {
          UNROLL
          for (int set = 0; set < sums.kSets; ++set) {
            if (!bits) break;
            sums.Add(set, kept[set], x + unsigned(__builtin_ctzll(bits)) * unsigned{kWidth});
            bits &= bits - 1;
          }
        }
        sums.StoreTo(to);
      }
    }
  }
}

// Takes a part of every output's values in each pass. Indices are sorted, so a pass reads about the
// same inputs for all outputs, and their rows stay in the L2 cache.
template <typename T, int kVectors>
void CsrProduct(const Input& in, const Weight& w, Index begin, Index end, Scratch& scratch) {
  constexpr Index kWidth = kVectors * kLanes;
  const Index last = in.inputs - 1, most_passes = CeilDiv(w.capacity, w.outputs * kPassValues);
  const Index passes = Min(CeilDiv(in.inputs * kWidth * sizeof(float), kPassBytes), most_passes);
  const float* x = scratch.x;
  std::memset(scratch.sums, 0, (end - begin) * kWidth * sizeof(float));
  for (Index pass = 0; pass < passes; ++pass) {
    for (Index output = begin; output < end; ++output) {
      float* to = scratch.sums + (output - begin) * kWidth;
      Sums<kVectors> sums(to);
      const Index first = Offset(w, output), stop = Offset(w, output + 1);
      if (stop <= first) continue;
      constexpr Index kRun = kScaled<T> ? kScaleRun : 1;
      const Index part = CeilDiv(stop - first, passes * kRun) * kRun;
      const Index from = first + pass * part;
      const Index until = Min(from + part, stop);
      for (Index at = from; at < until; at += 64) {
        const Index count = Min(64, until - at);
        float buffer[64];
        const float* kept = buffer;
        if constexpr (std::is_same_v<T, float>) {
          kept = static_cast<const float*>(w.values) + at;
        } else {
          for (Index i = 0; i < count; i += kLanes) {
            Store(buffer + i, CsrWeights<T>(w, output, first, at + i));
          }
        }
        const std::uint16_t* indices = w.indices + at;
        Index i = 0;
        for (; i + sums.kSets <= count; i += sums.kSets) {
          UNROLL
          for (int set = 0; set < sums.kSets; ++set) {
            sums.Add(set, kept[i + set], x + Min(indices[i + set], last) * kWidth);
          }
        }
        for (; i < count; ++i) sums.Add(0, kept[i], x + Min(indices[i], last) * kWidth);
      }
      sums.StoreTo(to);
    }
  }
}

// The choice of kernel.

// Whether a run of tiles prunes nothing, as in an output layer that is only quantized.
[[maybe_unused]] INLINE bool KeepsAll(const Weight& w, Index first, Index tiles) {
  const Index last = first + tiles - 1;
  return Offset(w, last) - Offset(w, first) == (tiles - 1) * kTileInputs * kTileOutputs &&
         !std::memcmp(w.bits + last * kTileOutputs, kFullTile, sizeof kFullTile);
}

// Multiplies by expanding, zeros and all, and returns true, if that is the quicker way.
template <typename T>
bool TryExpanding(const Input& in, const Weight& w, Index begin, Index end, Scratch& scratch) {
  const double density = double(w.capacity - kSlack) / double(in.inputs * w.outputs);
  if (in.rows > 6.4 + 27 * density) return false;  // Measured on Zen 3 and Zen 4.
  if (!Holds(scratch, in, kDealtFor + int(w.dtype))) Deal<T>(in, scratch);
  // A pruned weight must not meet a NaN or an infinity, and the other kernels skip it.
  if (!scratch.finite) return false;
  const Index tiles = CeilDiv(in.inputs, kTileInputs);
  for (Index output = begin; output < end; output += kTileOutputs) {
    if (in.rows == 1 && KeepsAll(w, output / kTileOutputs * tiles, tiles)) {
      ExpandProduct<T, 1, true>(in, w, scratch.x, 0, output);
      continue;
    }
    for (Index row = 0; row < in.rows; row += kMaxExpandRows) {
      WithConstant<kMaxExpandRows>(Min(in.rows - row, kMaxExpandRows), [&](auto rows) {
        ExpandProduct<T, decltype(rows)::value, false>(in, w, scratch.x, row, output);
      });
    }
  }
  return true;
}

template <typename T>
void RunAs(const Input& in, const Weight& w, Index begin, Index end, Scratch& scratch) {
  if constexpr (kCanExpand) {
    if (w.bits && TryExpanding<T>(in, w, begin, end, scratch)) return;
  }
  if (w.indices && in.rows == 1) return GatherProduct<T>(in, w, begin, end);
  const Index vectors = CeilDiv(in.rows, kLanes), width = vectors * kLanes;
  if (!Holds(scratch, in, kTransposed)) {
    const Index padded = CeilDiv(in.inputs, kTileInputs) * kTileInputs;
    const Index from = in.rows == width ? in.inputs : 0;
    std::memset(scratch.x + from * width, 0, (padded - from) * width * sizeof(float));
    Transpose(in.x, in.inputs, in.rows, in.inputs, scratch.x, width);
  }
  WithConstant<kMaxVectors>(vectors, [&](auto n) {
    if (w.bits) return BitmaskProduct<T, decltype(n)::value>(in, w, begin, end, scratch);
    CsrProduct<T, decltype(n)::value>(in, w, begin, end, scratch);
  });
  Transpose(scratch.sums, width, end - begin, in.rows, w.y + begin, w.y_stride);
}

void Run(const Input& in, const Weight& w, Index begin, Index end, Scratch& scratch) {
  switch (w.dtype) {
    case Dtype::kFloat32: return RunAs<float>(in, w, begin, end, scratch);
    case Dtype::kBFloat16: return RunAs<BFloat16>(in, w, begin, end, scratch);
    case Dtype::kFloat16: return RunAs<Float16>(in, w, begin, end, scratch);
    case Dtype::kInt8: return RunAs<Int8>(in, w, begin, end, scratch);
  }
}

}  // namespace

extern const TrainingKernels JAXSPARSE_TRAINING_KERNELS;
const Kernels JAXSPARSE_KERNELS = {kMaxVectors * kLanes, Run, &JAXSPARSE_TRAINING_KERNELS};

}  // namespace jaxsparse
