// The product y = x W of a packed weight, apart from XLA. formats.py describes the arrays.
#pragma once

#include <cstdint>

namespace jaxsparse {

using Index = std::int64_t;

static constexpr Index CeilDiv(Index a, Index b) { return (a + b - 1) / b; }

// A tile of the bitmask format has one 64-bit word for each of its outputs.
constexpr Index kTileInputs = 64;
constexpr Index kTileOutputs = 4;
// The least length of `values`, and what it has to spare: a kernel may read this far from an
// offset.
constexpr Index kSlack = kTileInputs * kTileOutputs;
// In CSR, this many values of an output share a scale. Those of an output that starts at the offset
// `first` are from scales[first / kScaleRun + output] on.
constexpr Index kScaleRun = 8;

enum class Dtype { kFloat32, kBFloat16, kFloat16, kInt8 };

// Kernels trust the sizes of these arrays, and none of their contents.
struct Weight {
  Dtype dtype;
  Index outputs;
  Index capacity;                // The length of `values` and of `indices`.
  const std::uint64_t* bits;     // Null in the CSR format.
  const std::uint16_t* indices;  // Null in the bitmask format.
  const std::uint32_t* offsets;
  const void* values;
  const float* scales;  // For int8 alone.
  float* y;             // Where the product goes,
  Index y_stride;       // and the distance between its rows.
};

struct Input {
  const float* x;
  Index rows;
  Index inputs;
};

// One thread's working memory, which also keeps the rearranged x from one task to the next.
struct Scratch {
  float* x;     // Room for Kernels::max_rows rows, with the inputs rounded up to whole tiles.
  float* sums;  // Room for Kernels::max_rows rows of kMaxTaskOutputs.
  const float* source = nullptr;
  int arrangement = 0;
  bool finite = false;
};

constexpr Index kMaxTaskOutputs = 256;

struct TrainingKernels;

// What kernels.cc gives for one instruction set.
struct Kernels {
  Index max_rows;
  // Multiplies at most `max_rows` rows by outputs [begin, end), which start on a tile.
  void (*run)(const Input&, const Weight&, Index begin, Index end, Scratch&);
  const TrainingKernels* training;
};

extern const Kernels avx512_kernels, avx2_kernels, neon_kernels, portable_kernels;

// What jaxsparse_configure has chosen.
const Kernels& ChosenKernels();
int MaxThreads();

// Multiplies one input by several weights, on several threads. Throws std::bad_alloc.
void Multiply(const Input& input, const Weight* weights, Index count);

}  // namespace jaxsparse

#define JAXSPARSE_EXPORT extern "C" __attribute__((visibility("default")))

// The name of an instruction set that this CPU has, the best first; null past the last.
JAXSPARSE_EXPORT const char* jaxsparse_instruction_set(int rank);
// Chooses the instruction set, by its rank, and the most threads that a product may use.
JAXSPARSE_EXPORT void jaxsparse_configure(int rank, int threads);
