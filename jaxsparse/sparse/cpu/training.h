// The three matmuls of a training step, apart from XLA. docs/formats.md describes the arrays.
#pragma once

#include <cstdint>

#include "product.h"

namespace jaxsparse {

// Where a trainable weight's values lie: compressed sparse rows of blocks, a row for each block of
// outputs. Kernels trust the sizes of these arrays, and none of their contents.
struct Pattern {
  Index inputs, outputs;
  Index block_inputs, block_outputs;
  Index capacity;                // The length of `indices` and of `slots`, at least 1.
  const std::uint32_t* indices;  // Each entry's block of inputs, rising within a row.
  const std::uint32_t* offsets;  // Each row's first entry, and then the end of the last row.
  const std::uint32_t* slots;    // Where each entry's block is in the values.
};

// Some rows of an activation, transposed in strips of TrainingKernels::strip_rows. A strip is
// [feature][row], with its rows padded with zeros to whole vectors.
struct Strips {
  float* data;
  Index rows, features;
};

// What training_kernels.cc gives for one instruction set. Each call does the part [begin, end) of
// its result, and no sum's order depends on how the result is divided.
struct TrainingKernels {
  Index strip_rows;
  // Fills some features of one strip, from the rows at `from`.
  void (*transpose)(const float* from, const Strips&, Index strip, Index begin, Index end);
  // Some outputs of y = x W, for one strip. `scratch` has room for strip_rows of each.
  void (*forward)(const Pattern&, const float* values, const Strips& x, Index strip, Index begin,
                  Index end, float* scratch, float* y);
  // Some blocks of inputs of x = y W', for one strip. `scratch` has room for strip_rows of each
  // input.
  void (*transposed)(const Pattern&, const float* values, const Strips& y, Index strip, Index begin,
                     Index end, float* scratch, float* x);
  // Adds x' y to the values of some rows of the pattern. `sums` has a zero for each of those
  // values, and kMaxLanes more.
  void (*sampled)(const Pattern&, const Strips& x, const Strips& y, Index begin, Index end,
                  float* sums, float* values);
};

constexpr Index kMaxLanes = 16;

// x is (rows, inputs), and y is (rows, outputs). The last argument is the result. They run on
// several threads, and throw std::bad_alloc.
void Forward(const Pattern&, Index rows, const float* x, const float* values, float* y);
void Transposed(const Pattern&, Index rows, const float* y, const float* values, float* x);
void Sampled(const Pattern&, Index rows, const float* x, const float* y, float* values);

}  // namespace jaxsparse
