// Divides the matmuls of a training step into tasks for the threads.
#include "training.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <new>

#include "threads.h"

namespace jaxsparse {
namespace {

// Rows are transposed in groups of about this size, which bounds the memory and stays in the cache.
constexpr Index kGroupBytes = 4 << 20;
constexpr Index kWorkPerThread = 200'000;  // In multiply-adds.
constexpr Index kTransposeFeatures = 512;
constexpr Index kForwardOutputs = 128;
constexpr Index kTransposedBytes = 256 << 10, kTransposedValuesPerOutput = 64;
// A task of the sampled matmul reads all of x, so it needs enough values to be worth that.
constexpr Index kSampledValuesPerInput = 16;

// Memory that a thread keeps from one call to the next, since fresh pages are slow.
class Buffer {
 public:
  float* Reserve(Index floats) {
    const Index lines = CeilDiv(floats, 16);
    if (held_ < lines) {
      memory_.reset(new Line[lines]);
      held_ = lines;
    }
    return reinterpret_cast<float*>(memory_.get());
  }

 private:
  struct alignas(64) Line {
    float floats[16];
  };
  std::unique_ptr<Line[]> memory_;
  Index held_ = 0;
};

thread_local Buffer x_buffer, y_buffer, scratch_buffer;

// Calls task(0) to task(count - 1). Each thread has a run of them, and then helps the others.
template <typename F>
void ForEachTask(int threads, Index count, F task) {
  struct alignas(64) Cursor {
    std::atomic<Index> taken{0};
  };
  threads = int(std::clamp<Index>(count, 1, threads));
  std::vector<Cursor> cursors(threads);
  std::atomic<bool> out_of_memory{false};
  const auto job = [&](int thread) {
    try {
      for (int turn = 0; turn < threads; ++turn) {
        const Index run = (thread + turn) % threads;
        const Index first = count * run / threads, last = count * (run + 1) / threads;
        for (Index next; (next = first + cursors[run].taken++) < last;) task(next);
      }
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  };
  RunOnThreads(threads, std::cref(job));
  if (out_of_memory) throw std::bad_alloc();
}

Index ValueCount(const Pattern& p) { return p.capacity * p.block_inputs * p.block_outputs; }

// How one matmul is run.
struct Plan {
  const TrainingKernels& kernels;
  int threads;
  Index group_rows;

  Plan(const Pattern& p, Index rows) : kernels(*ChosenKernels().training) {
    const Index work = (ValueCount(p) + 4 * (p.inputs + p.outputs)) * std::max<Index>(rows, 8);
    threads = int(std::clamp<Index>(work / kWorkPerThread, 1, MaxThreads()));
    const Index strip_bytes = (p.inputs + p.outputs) * kernels.strip_rows * Index{sizeof(float)};
    group_rows = std::max<Index>(kGroupBytes / strip_bytes, 1) * kernels.strip_rows;
  }

  Index StripCount(const Strips& strips) const { return CeilDiv(strips.rows, kernels.strip_rows); }

  // Transposes the group of rows that starts at `first`.
  Strips Transpose(const float* all, Index first, Index rows, Index features, Buffer& to) const {
    const Index taken = std::min(group_rows, rows - first);
    const Strips strips = {to.Reserve(CeilDiv(taken, kMaxLanes) * kMaxLanes * features), taken,
                           features};
    const Index parts = CeilDiv(features, kTransposeFeatures);
    ForEachTask(threads, StripCount(strips) * parts, [&](Index task) {
      const Index begin = task % parts * kTransposeFeatures;
      const Index end = std::min(begin + kTransposeFeatures, features);
      kernels.transpose(all + first * features, strips, task / parts, begin, end);
    });
    return strips;
  }
};

}  // namespace

void Forward(const Pattern& p, Index rows, const float* x, const float* values, float* y) {
  const Plan plan(p, rows);
  const Index parts = CeilDiv(p.outputs, kForwardOutputs);
  for (Index first = 0; first < rows; first += plan.group_rows) {
    const Strips strips = plan.Transpose(x, first, rows, p.inputs, x_buffer);
    ForEachTask(plan.threads, plan.StripCount(strips) * parts, [&](Index task) {
      const Index begin = task % parts * kForwardOutputs;
      const Index end = std::min(begin + kForwardOutputs, p.outputs);
      float* scratch = scratch_buffer.Reserve(kForwardOutputs * plan.kernels.strip_rows);
      plan.kernels.forward(p, values, strips, task / parts, begin, end, scratch,
                           y + first * p.outputs);
    });
  }
}

void Transposed(const Pattern& p, Index rows, const float* y, const float* values, float* x) {
  const Plan plan(p, rows);
  const Index blocks = p.inputs / p.block_inputs;
  for (Index first = 0; first < rows; first += plan.group_rows) {
    const Strips strips = plan.Transpose(y, first, rows, p.outputs, y_buffer);
    // Each task searches every row of the pattern, so small parts pay only where rows are long.
    const Index for_threads = CeilDiv(plan.threads, plan.StripCount(strips));
    const Index for_cache = CeilDiv(p.inputs * plan.kernels.strip_rows * 4, kTransposedBytes);
    const Index worth = ValueCount(p) / (kTransposedValuesPerOutput * p.outputs);
    const Index parts = std::min(std::max(for_threads, std::min(for_cache, worth)), blocks);
    const Index room = CeilDiv(blocks, parts) * p.block_inputs * plan.kernels.strip_rows;
    ForEachTask(plan.threads, plan.StripCount(strips) * parts, [&](Index task) {
      const Index part = task % parts;
      float* scratch = scratch_buffer.Reserve(room);
      plan.kernels.transposed(p, values, strips, task / parts, blocks * part / parts,
                              blocks * (part + 1) / parts, scratch, x + first * p.inputs);
    });
  }
}

void Sampled(const Pattern& p, Index rows, const float* x, const float* y, float* values) {
  const Plan plan(p, rows);
  const Index pattern_rows = p.outputs / p.block_outputs;
  const Index worth = ValueCount(p) / (kSampledValuesPerInput * p.inputs);
  const Index parts = std::min(CeilDiv(worth + 1, plan.threads) * plan.threads, pattern_rows);
  std::memset(values, 0, ValueCount(p) * sizeof(float));
  for (Index first = 0; first < rows; first += plan.group_rows) {
    const Strips x_strips = plan.Transpose(x, first, rows, p.inputs, x_buffer);
    const Strips y_strips = plan.Transpose(y, first, rows, p.outputs, y_buffer);
    ForEachTask(plan.threads, parts, [&](Index part) {
      const Index begin = pattern_rows * part / parts, end = pattern_rows * (part + 1) / parts;
      const Index from = std::min<Index>(p.offsets[begin], p.capacity);
      const Index entries = std::clamp<Index>(p.offsets[end], from, p.capacity) - from;
      const Index room = entries * p.block_inputs * p.block_outputs + kMaxLanes;
      float* sums = scratch_buffer.Reserve(room);
      std::memset(sums, 0, room * sizeof(float));
      plan.kernels.sampled(p, x_strips, y_strips, begin, end, sums, values);
    });
  }
}

}  // namespace jaxsparse
