// The kernels of a training step, compiled once for each instruction set.
//
// Each takes one kept value at a time to a few vectors of rows. A row of blocks is walked once for
// each place in a block, so the same inner loops serve blocks and single weights.
#include "rows.h"
#include "training.h"
#include "vectors.h"

namespace jaxsparse {
namespace {

constexpr int kStripVectors = kLanes == 4 ? 8 : 4;
constexpr Index kStripRows = kStripVectors * kLanes;

INLINE Index Max(Index a, Index b) { return a > b ? a : b; }

// One of some Strips.
struct Strip {
  float* data;
  Index first_row, rows, vectors;

  Strip(const Strips& strips, Index number)
      : data(strips.data + number * kStripRows * strips.features),
        first_row(number * kStripRows),
        rows(Min(kStripRows, strips.rows - first_row)),
        vectors(CeilDiv(rows, kLanes)) {}
};

void TransposeStrip(const float* from, const Strips& strips, Index number, Index begin, Index end) {
  const Strip strip(strips, number);
  const Index width = strip.vectors * kLanes;
  float* to = strip.data + begin * width;
  if (strip.rows < width) std::memset(to, 0, (end - begin) * width * sizeof(float));
  from += strip.first_row * strips.features + begin;
  Transpose(from, strips.features, strip.rows, end - begin, to, width);
}

// Reads a pattern. All that it gives is in bounds, whatever the arrays hold. Without kBlocks, its
// multiplications are by constants.
template <int kVectorCount, bool kBlocks>
struct Reader {
  static constexpr int kVectors = kVectorCount;
  static constexpr Index kWidth = kVectors * kLanes;

  const Pattern p;
  const std::uint32_t first_index, last_index, last_slot;

  // It takes the blocks of inputs [begin, end), and counts them from `begin`.
  Reader(const Pattern& pattern, Index begin, Index end)
      : p(pattern), first_index(begin), last_index(end - begin - 1), last_slot(p.capacity - 1) {}

  INLINE Index BlockInputs() const { return kBlocks ? p.block_inputs : 1; }
  INLINE Index BlockOutputs() const { return kBlocks ? p.block_outputs : 1; }
  INLINE Index Offset(Index row) const { return Min(p.offsets[row], p.capacity); }

  // Where an entry's first input is in a strip.
  INLINE Index InputAt(Index entry, std::uint32_t first = 0) const {
    const std::uint32_t index = p.indices[entry] - first;
    return Index(index < last_index ? index : last_index) * (BlockInputs() * kWidth);
  }

  // Where an entry's first value is.
  INLINE Index ValueAt(Index entry) const {
    const std::uint32_t slot = p.slots[entry];
    return Index(slot < last_slot ? slot : last_slot) * (BlockInputs() * BlockOutputs());
  }

  // The first entry of a row whose index is at least `index`.
  INLINE Index Find(Index row, Index index) const {
    Index first = Offset(row);
    if (index == 0) return first;
    if (index * BlockInputs() == p.inputs) return Offset(row + 1);
    for (Index count = Offset(row + 1) - first; count > 0; count /= 2) {
      first += p.indices[first + count / 2] < index ? count - count / 2 : 0;
    }
    return first;
  }

  // Prefetches what Find reads of a row, and its likely entries between two shares of the inputs.
  INLINE void PrefetchRow(Index row, float from, float to, const float* values) const {
    const Index first = Offset(row), count = Offset(row + 1) - first;
    for (Index at = 0; at < count; at += 16) Prefetch(p.indices + first, 4 * at);
    for (Index at = Index(count * from), stop = Index(count * to); at < stop; at += 16) {
      Prefetch(p.slots + first, 4 * at);
      Prefetch(values + first, 4 * at);
    }
  }
};

template <typename F>
INLINE void WithReader(const Pattern& p, Index vectors, Index begin, Index end, F f) {
  WithConstant<kStripVectors>(vectors, [&](auto count) {
    if (p.block_inputs * p.block_outputs > 1) return f(Reader<count, true>(p, begin, end));
    f(Reader<count, false>(p, begin, end));
  });
}

// The inner loops. Each is a function of its own with a copy of the reader: otherwise the compiler
// keeps their counters in memory, which halves their speed.

// y += value * x[input], for the entries [entry, stop).
template <typename R>
NOINLINE void Accumulate(const R& shared, Index entry, Index stop, const float* values,
                         const float* x, float* y) {
  const R reader = shared;
  Sums<R::kVectors> sums(y);
  for (; entry + sums.kSets <= stop; entry += sums.kSets) {
    UNROLL
    for (int set = 0; set < sums.kSets; ++set) {
      sums.Add(set, values[reader.ValueAt(entry + set)], x + reader.InputAt(entry + set));
    }
  }
  for (; entry < stop; ++entry) {
    sums.Add(0, values[reader.ValueAt(entry)], x + reader.InputAt(entry));
  }
  sums.StoreTo(y);
}

// x[input] += value * y, for the entries [entry, stop).
template <typename R>
NOINLINE void Scatter(const R& shared, Index entry, Index stop, const float* values, const float* y,
                      float* x) {
  const R reader = shared;
  Vec own_y[R::kVectors];
  UNROLL
  for (int v = 0; v < R::kVectors; ++v) own_y[v] = Widen(y + v * kLanes);
  _Pragma("GCC unroll 2") for (; entry < stop; ++entry) {
    const float value = values[reader.ValueAt(entry)];
    float* to = const_cast<float*>(Opaque(x + reader.InputAt(entry, reader.first_index)));
    Vec sums[R::kVectors];
    UNROLL
    for (int v = 0; v < R::kVectors; ++v) sums[v] = Widen(to + v * kLanes) + value * own_y[v];
    UNROLL
    for (int v = 0; v < R::kVectors; ++v) Store(to + v * kLanes, sums[v]);
  }
}

// Lane i of the result is the sum of the lanes of vector i.
INLINE Vec SumEach(Vec (&v)[kLanes]) {
#if defined(JAXSPARSE_AVX2)  // Zip crosses the halves of a register, which is slow here.
  const auto pair = [](Vec a, Vec b) INLINE_LAMBDA {
    return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
  };
  const Vec low = pair(pair(v[0], v[1]), pair(v[2], v[3]));
  const Vec high = pair(pair(v[4], v[5]), pair(v[6], v[7]));
  return _mm256_blend_ps(low, high, 0xf0) + _mm256_permute2f128_ps(low, high, 0x21);
#else
  UNROLL
  for (int round = 1; round <= __builtin_ctz(kLanes); ++round) {
    const int half = kLanes >> round;
    UNROLL
    for (int i = 0; i < half; ++i) v[i] = Zip<0>(v[i], v[i + half]) + Zip<1>(v[i], v[i + half]);
  }
  return v[0];
#endif
}

// Adds the dot product of x[input] and y to the next of `sums`, for the entries [entry, stop).
template <typename R>
NOINLINE void AddDots(const R& shared, Index entry, Index stop, const float* x, const float* y,
                      float* sums) {
  const R reader = shared;
  Vec own_y[R::kVectors], dots[kLanes];
  UNROLL
  for (int v = 0; v < R::kVectors; ++v) own_y[v] = Widen(y + v * kLanes);
  const auto dot = [&](Index of) INLINE_LAMBDA {
    const float* own_x = Opaque(x + reader.InputAt(of));
    Vec sum = own_y[0] * Widen(own_x);
    UNROLL
    for (int v = 1; v < R::kVectors; ++v) sum += own_y[v] * Widen(own_x + v * kLanes);
    return sum;
  };
  for (; entry + kLanes <= stop; entry += kLanes, sums += kLanes) {
    UNROLL
    for (int i = 0; i < kLanes; ++i) dots[i] = dot(entry + i);
    Store(sums, Widen(sums) + SumEach(dots));
  }
  if (entry == stop) return;
  UNROLL
  for (int i = 0; i < kLanes; ++i) dots[i] = entry + i < stop ? dot(entry + i) : Vec{};
  Store(sums, Widen(sums) + SumEach(dots));
}

// The kernels.

void Forward(const Pattern& p, const float* values, const Strips& x, Index number, Index begin,
             Index end, float* scratch, float* y) {
  const Strip strip(x, number);
  const Index width = strip.vectors * kLanes;
  std::memset(scratch, 0, (end - begin) * width * sizeof(float));
  WithReader(p, strip.vectors, 0, p.inputs / p.block_inputs, [&](const auto& reader) {
    for (Index output = begin; output < end; ++output) {
      const Index row = output / reader.BlockOutputs();
      for (Index input = 0; input < reader.BlockInputs(); ++input) {
        const Index place = input * reader.BlockOutputs() + output % reader.BlockOutputs();
        Accumulate(reader, reader.Offset(row), reader.Offset(row + 1), values + place,
                   strip.data + input * width, scratch + (output - begin) * width);
      }
    }
  });
  y += strip.first_row * p.outputs + begin;
  Transpose(scratch, width, end - begin, strip.rows, y, p.outputs);
}

void Transposed(const Pattern& p, const float* values, const Strips& y, Index number, Index begin,
                Index end, float* scratch, float* x) {
  const Strip strip(y, number);
  const Index width = strip.vectors * kLanes, inputs = (end - begin) * p.block_inputs;
  std::memset(scratch, 0, inputs * width * sizeof(float));
  // The CPU cannot foresee a search, nor the jump from a part of one row to that of the next.
  const bool prefetches = inputs < p.inputs && p.block_inputs * p.block_outputs == 1;
  const float from = float(begin) / p.inputs, to = float(end) / p.inputs;
  WithReader(p, strip.vectors, begin, end, [&](const auto& reader) {
    for (Index output = 0; output < p.outputs; ++output) {
      const Index row = output / reader.BlockOutputs();
      if (prefetches && row + 2 < p.outputs) reader.PrefetchRow(row + 2, from, to, values);
      const Index first = reader.Find(row, begin), stop = reader.Find(row, end);
      for (Index input = 0; input < reader.BlockInputs(); ++input) {
        const Index place = input * reader.BlockOutputs() + output % reader.BlockOutputs();
        Scatter(reader, first, stop, values + place, strip.data + output * width,
                scratch + input * width);
      }
    }
  });
  x += strip.first_row * p.inputs + begin * p.block_inputs;
  Transpose(scratch, width, inputs, strip.rows, x, p.inputs);
}

// Calls f(output, input in its block, first entry, end of the entries, number of earlier values)
// for the rows [begin, end). Even wrong offsets give no more values than the first and last span.
template <typename R, typename F>
INLINE void ForEachRun(const R& reader, Index begin, Index end, F f) {
  Index first = reader.Offset(begin), earlier = 0;
  for (Index row = begin; row < end; ++row) {
    const Index stop = Max(first, Min(reader.Offset(row + 1), reader.Offset(end)));
    for (Index output = 0; output < reader.BlockOutputs(); ++output) {
      for (Index input = 0; input < reader.BlockInputs(); ++input) {
        f(row * reader.BlockOutputs() + output, input, first, stop, earlier);
        earlier += stop - first;
      }
    }
    first = stop;
  }
}

void Sampled(const Pattern& p, const Strips& x, const Strips& y, Index begin, Index end,
             float* sums, float* values) {
  const Index blocks = p.inputs / p.block_inputs;
  for (Index number = 0; number * kStripRows < x.rows; ++number) {
    const Strip x_strip(x, number), y_strip(y, number);
    const Index width = x_strip.vectors * kLanes;
    WithReader(p, x_strip.vectors, 0, blocks, [&](const auto& reader) {
      ForEachRun(reader, begin, end,
                 [&](Index output, Index input, Index first, Index stop, Index at) {
                   AddDots(reader, first, stop, x_strip.data + input * width,
                           y_strip.data + output * width, sums + at);
                 });
    });
  }
  const Reader<1, true> reader(p, 0, blocks);
  ForEachRun(reader, begin, end, [&](Index output, Index input, Index first, Index stop, Index at) {
    float* own_values = values + input * p.block_outputs + output % p.block_outputs;
    for (Index entry = first; entry < stop; ++entry)
      own_values[reader.ValueAt(entry)] += sums[at++];
  });
}

}  // namespace

extern const TrainingKernels JAXSPARSE_TRAINING_KERNELS = {kStripRows, TransposeStrip, Forward,
                                                           Transposed, Sampled};

}  // namespace jaxsparse
