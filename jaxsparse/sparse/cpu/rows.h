// What the kernels for inference and for training share: working on vectors of the batch's rows.
#pragma once

#include "product.h"
#include "vectors.h"

namespace jaxsparse {
namespace {

INLINE Index Min(Index a, Index b) { return a < b ? a : b; }

// A prefetch never faults, so it may point past an array.
INLINE void Prefetch(const void* base, Index bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes));
}

// Calls f with n, which is from 1 to kMax, as a constant.
template <int kMax, typename F>
INLINE void WithConstant(Index n, F f) {
  if (n == kMax) return f(std::integral_constant<int, kMax>());
  if constexpr (kMax > 1) WithConstant<kMax - 1>(n, f);
}

// Writes to[j][i] = from[i][j] for i < rows and j < columns.
inline void Transpose(const float* from, Index from_stride, Index rows, Index columns, float* to,
                      Index to_stride) {
  // The inner loop runs along the side whose rows are further apart, which the CPU then prefetches.
  const bool along_to = to_stride > from_stride;
  for (Index outer = 0; outer < (along_to ? columns : rows); outer += kLanes) {
    for (Index inner = 0; inner < (along_to ? rows : columns); inner += kLanes) {
      const Index i = along_to ? inner : outer, j = along_to ? outer : inner;
      const float* source = from + i * from_stride + j;
      float* target = to + j * to_stride + i;
      if (i + kLanes > rows || j + kLanes > columns) {
        for (Index a = 0; a < Min(kLanes, rows - i); ++a) {
          for (Index b = 0; b < Min(kLanes, columns - j); ++b) {
            target[b * to_stride + a] = source[a * from_stride + b];
          }
        }
        continue;
      }
      Vec v[kLanes], zipped[kLanes];
      UNROLL
      for (int a = 0; a < kLanes; ++a) v[a] = Widen(source + a * from_stride);
      UNROLL
      for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
        UNROLL
        for (int a = 0; a < kLanes / 2; ++a) {
          zipped[2 * a] = Zip<0>(v[a], v[a + kLanes / 2]);
          zipped[2 * a + 1] = Zip<1>(v[a], v[a + kLanes / 2]);
        }
        UNROLL
        for (int a = 0; a < kLanes; ++a) v[a] = zipped[a];
      }
      UNROLL
      for (int a = 0; a < kLanes; ++a) Store(target + a * to_stride, v[a]);
    }
  }
}

// Keeps an address whole in one register, by hiding from the compiler how it was made.
INLINE const float* Opaque(const float* address) {
  asm("" : "+r"(address));
  return address;
}

// One output's sums for kVectors vectors of rows. Successive values go to different sets of
// registers, so that an addition need not wait for the one before it.
template <int kVectors>
struct Sums {
  static constexpr int kSets = kVectors <= 2 ? 4 : kVectors <= 4 ? 2 : 1;
  Vec sets[kSets][kVectors] = {};

  INLINE explicit Sums(const float* so_far) {
    UNROLL
    for (int v = 0; v < kVectors; ++v) sets[0][v] = Widen(so_far + v * kLanes);
  }
  INLINE void Add(int set, float value, const float* rows) {
    rows = Opaque(rows);  // Intel's cores split a multiply-add whose address has an index.
    UNROLL
    for (int v = 0; v < kVectors; ++v) sets[set][v] += value * Widen(rows + v * kLanes);
  }
  INLINE void StoreTo(float* to) const {
    UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Vec total = sets[0][v];
      UNROLL
      for (int set = 1; set < kSets; ++set) total += sets[set][v];
      Store(to + v * kLanes, total);
    }
  }
};

}  // namespace
}  // namespace jaxsparse
