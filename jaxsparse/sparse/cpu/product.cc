// Chooses the instruction set, and divides a product into tasks for the threads.
#include "product.h"

#include <algorithm>
#include <new>

#include "threads.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace jaxsparse {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

std::vector<InstructionSet> Detect() {
  std::vector<InstructionSet> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  unsigned a, b, c = 0, d;
  __get_cpuid(1, &a, &b, &c, &d);  // Not every compiler's builtin knows F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2") && c & bit_F16C) {
    if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vbmi2")) {
      found.push_back({"avx512", &avx512_kernels});
    }
    found.push_back({"avx2", &avx2_kernels});
  }
#elif defined(__aarch64__)
  found.push_back({"neon", &neon_kernels});
#endif
  found.push_back({"portable", &portable_kernels});
  return found;
}

const std::vector<InstructionSet> instruction_sets = Detect();
std::atomic<const Kernels*> chosen_kernels{instruction_sets[0].kernels};
std::atomic<int> max_threads{1};

// Work is counted in multiply-adds, as if each product had kRowsPerRead more rows: reading a value
// from memory takes about as long as that many.
constexpr Index kRowsPerRead = 8;
constexpr Index kWorkPerThread = 100'000;
constexpr Index kWorkPerTask = 150'000;

// This thread's scratch, or one with null pointers if there is no memory for it.
Scratch ScratchFor(const Input& in, Index max_rows) {
  struct alignas(64) Line {
    float floats[16];
  };
  thread_local std::unique_ptr<Line[]> memory;
  thread_local Index held = 0;
  const Index rows = std::min(max_rows, CeilDiv(in.rows, 16) * 16);
  const Index x_lines = rows * CeilDiv(in.inputs, kTileInputs) * kTileInputs / 16;
  const Index lines = x_lines + rows * kMaxTaskOutputs / 16;
  if (held < lines) {
    memory.reset(new (std::nothrow) Line[lines]);
    held = memory ? lines : 0;
  }
  if (!memory) return {nullptr, nullptr};
  return {reinterpret_cast<float*>(&memory[0]), reinterpret_cast<float*>(&memory[x_lines])};
}

}  // namespace

const Kernels& ChosenKernels() { return *chosen_kernels; }
int MaxThreads() { return max_threads; }

void Multiply(const Input& in, const Weight* weights, Index count) {
  const Kernels& kernels = *chosen_kernels;
  Index outputs = 0, reads = 0;
  for (const Weight* w = weights; w < weights + count; ++w) {
    outputs += w->outputs;
    reads += w->capacity + (w->bits ? w->outputs * in.inputs / 8 : w->outputs * 8);
  }
  if (in.rows == 0 || outputs == 0) return;

  // A task is some rows by some outputs of one weight. Each thread gets at least four.
  const Index task_rows = kernels.max_rows;
  const Index row_blocks = CeilDiv(in.rows, task_rows);
  const Index work = reads * (in.rows + kRowsPerRead);
  const int threads = int(std::clamp<Index>(work / kWorkPerThread, 1, max_threads));
  const Index wanted =
      in.rows < kRowsPerRead ? outputs * kWorkPerTask / work : outputs * row_blocks / (4 * threads);
  const Index task_outputs = std::clamp<Index>(CeilDiv(wanted, 16) * 16, 16, kMaxTaskOutputs);
  Index output_blocks = 0;
  for (Index i = 0; i < count; ++i) output_blocks += CeilDiv(weights[i].outputs, task_outputs);
  const Index tasks = row_blocks * output_blocks;

  // Each thread has a run of tasks, so that it reads memory in order. Then it helps the others.
  struct alignas(64) Cursor {
    std::atomic<Index> taken{0};
  };
  std::vector<Cursor> cursors(threads);
  if (!ScratchFor(in, kernels.max_rows).x) throw std::bad_alloc();
  const auto job = [&](int thread) {
    Scratch scratch = ScratchFor(in, kernels.max_rows);
    if (!scratch.x) return;
    for (int turn = 0; turn < threads; ++turn) {
      const Index run = (thread + turn) % threads;
      const Index first = tasks * run / threads, last = tasks * (run + 1) / threads;
      for (Index task; (task = first + cursors[run].taken++) < last;) {
        const Index row = task / output_blocks * task_rows;
        Index begin = task % output_blocks * task_outputs;
        const Weight* w = weights;
        for (; begin >= w->outputs; ++w) begin -= CeilDiv(w->outputs, task_outputs) * task_outputs;
        Weight part = *w;
        part.y += row * part.y_stride;
        const Input rows = {in.x + row * in.inputs, std::min(task_rows, in.rows - row), in.inputs};
        kernels.run(rows, part, begin, std::min(begin + task_outputs, part.outputs), scratch);
      }
    }
  };
  RunOnThreads(threads, std::cref(job));
}

}  // namespace jaxsparse

const char* jaxsparse_instruction_set(int rank) {
  const auto& sets = jaxsparse::instruction_sets;
  return rank >= 0 && rank < int(sets.size()) ? sets[rank].name : nullptr;
}

void jaxsparse_configure(int rank, int threads) {
  if (!jaxsparse_instruction_set(rank)) return;
  jaxsparse::chosen_kernels = jaxsparse::instruction_sets[rank].kernels;
  jaxsparse::max_threads = std::max(threads, 1);
}
