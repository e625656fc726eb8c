// Checks the kernels without Python, for an emulator or a sanitizer: `nox -s neon sanitizers`.
// Every array has its exact size, so that AddressSanitizer sees any read past its end.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "product.h"
#include "training.h"

namespace {

using namespace jaxsparse;
using Random = std::mt19937_64;

// A random weight, dense and packed. Its values are quarters up to 7/4, which every dtype holds.
struct Packed {
  Dtype dtype;
  bool bitmask;
  Index inputs, outputs;
  std::vector<double> dense;
  std::vector<std::uint64_t> bits;
  std::vector<std::uint16_t> indices;
  std::vector<std::uint32_t> offsets;
  std::vector<char> values;
  std::vector<float> scales;
  Index count = 0;

  Packed(Dtype dtype, bool bitmask, Index inputs, Index outputs, double density, Random& random)
      : dtype(dtype), bitmask(bitmask), inputs(inputs), outputs(outputs), dense(inputs * outputs) {
    const auto new_scale = [&] {
      scales.push_back(dtype == Dtype::kInt8 ? 0.25f * float(1 + random() % 3) : 0.25f);
    };
    // Draws one output's weights for the inputs from `first` to `last`.
    const auto draw = [&](Index output, Index first, Index last) {
      const Index start = count;
      if (bitmask) new_scale();
      if (!bitmask) scales.resize(start / kScaleRun + output);
      for (Index i = first; i < std::min(last, inputs) && output < outputs; ++i) {
        if (!std::bernoulli_distribution(density)(random)) continue;
        if (!bitmask && (count - start) % kScaleRun == 0) new_scale();
        const int quarters = int(1 + random() % 7) * (random() % 2 ? 1 : -1);
        dense[output * inputs + i] = quarters * scales.back();
        Append(quarters);
        if (bitmask) bits.back() |= std::uint64_t{1} << (i - first);
        if (!bitmask) indices.push_back(i);
      }
    };
    for (Index output = 0; output < outputs; output += bitmask ? kTileOutputs : 1) {
      for (Index first = 0; first < inputs; first += bitmask ? kTileInputs : inputs) {
        offsets.push_back(count);
        if (!bitmask) draw(output, 0, inputs);
        for (Index o = 0; bitmask && o < kTileOutputs; ++o) {
          bits.push_back(0);
          draw(output + o, first, first + kTileInputs);
        }
      }
    }
    if (!bitmask) offsets.push_back(count);
    for (Index i = 0; i < kSlack; ++i) Append(0);
    indices.resize(count);
    if (!bitmask) scales.resize(count / kScaleRun + outputs);
    bits.shrink_to_fit(), indices.shrink_to_fit(), offsets.shrink_to_fit();
    values.shrink_to_fit(), scales.shrink_to_fit();
  }

  void Append(int quarters) {
    const float value = float(quarters) / 4;
    std::uint32_t word;
    std::memcpy(&word, &value, 4);
    if (dtype == Dtype::kBFloat16) word >>= 16;
    if (dtype == Dtype::kFloat16 && quarters) {
      word = (word >> 16 & 0x8000) | ((word & 0x7fffffff) - (112 << 23)) >> 13;
    }
    if (dtype == Dtype::kInt8) word = quarters;
    const int bytes = dtype == Dtype::kFloat32 ? 4 : dtype == Dtype::kInt8 ? 1 : 2;
    for (int i = 0; i < bytes; ++i) values.push_back(char(word >> 8 * i));
    ++count;
  }

  std::vector<float> Times(const std::vector<float>& x) const {
    const Index rows = Index(x.size()) / inputs;
    std::vector<float> y(rows * outputs, -1e9f);
    const Weight weight = {dtype,
                           outputs,
                           count,
                           bitmask ? bits.data() : nullptr,
                           bitmask ? nullptr : indices.data(),
                           offsets.data(),
                           values.data(),
                           dtype == Dtype::kInt8 ? scales.data() : nullptr,
                           y.data(),
                           outputs};
    Multiply({x.data(), rows, inputs}, &weight, 1);
    return y;
  }
};

// The number of products that were wrong. The sums are small multiples of 1/4, and so exact.
int Check(unsigned seed) {
  Random random(seed);
  int wrong = 0;
  for (const Index rows : {1, 2, 3, 5, 11, 19, 37, 70}) {
    for (int kind = 0; kind < 8; ++kind) {
      // Whole tiles may be full, and CSR takes many inputs in several passes.
      const Index widths[] = {Index(1 + random() % 200), 128, rows > 30 ? 1100 : 63};
      const Index inputs = widths[random() % 4 % 3], outputs = 1 + random() % (rows < 4 ? 600 : 70);
      const double densities[] = {0, 0.05, 0.5, 0.5, 1}, density = densities[random() % 5];
      Packed weight(Dtype(kind % 4), kind < 4, inputs, outputs, density, random);
      std::vector<float> x(rows * inputs);
      for (float& each : x) each = float(int(random() % 17) - 8);
      if (random() % 4 == 0) x[random() % x.size()] = NAN;

      const std::vector<float> y = weight.Times(x);
      bool right = true;
      for (Index at = 0; at < rows * outputs; ++at) {
        double sum = 0;
        for (Index i = 0; i < inputs; ++i) {
          const double w = weight.dense[at % outputs * inputs + i];
          if (w != 0) sum += w * x[at / outputs * inputs + i];
        }
        right &= std::isnan(sum) ? std::isnan(y[at]) : y[at] == sum;
      }
      if (!right) std::printf("Wrong: seed %u, %d rows, kind %d\n", seed, int(rows), kind);
      wrong += !right;

      // Whatever the arrays hold, the kernels must stay inside them.
      for (auto& word : weight.bits) word = random() % 2 ? random() : ~std::uint64_t{0};
      for (auto& index : weight.indices) index = random() % 2 ? random() : inputs;
      for (auto& offset : weight.offsets)
        offset = random() % 2 ? random() : random() % weight.count;
      weight.Times(x);
    }
  }
  return wrong;
}

// A random trainable weight, whose slots are shuffled and not all in use.
struct Trainable {
  Index inputs, outputs, block_inputs, block_outputs;
  std::vector<std::uint32_t> indices, offsets, slots;

  Trainable(Index columns, Index rows, Index block_inputs, Index block_outputs, double density,
            Random& random)
      : inputs(columns * block_inputs),
        outputs(rows * block_outputs),
        block_inputs(block_inputs),
        block_outputs(block_outputs) {
    for (Index row = 0; row < rows; ++row) {
      offsets.push_back(indices.size());
      for (Index column = 0; column < columns; ++column) {
        if (std::bernoulli_distribution(density)(random)) indices.push_back(column);
      }
    }
    offsets.push_back(indices.size());
    indices.resize(indices.size() + 1 + random() % 2);
    slots.resize(indices.size());
    std::iota(slots.begin(), slots.end(), 0);
    std::shuffle(slots.begin(), slots.end(), random);
    indices.shrink_to_fit(), offsets.shrink_to_fit();
  }

  Pattern View() const {
    return {inputs,         outputs,        block_inputs, block_outputs, Index(indices.size()),
            indices.data(), offsets.data(), slots.data()};
  }

  // Calls f(input, output, place in the values) for each kept weight.
  template <typename F>
  void ForEachWeight(F f) const {
    for (Index output = 0; output < outputs; ++output) {
      const Index row = output / block_outputs;
      for (Index entry = offsets[row]; entry < offsets[row + 1]; ++entry) {
        for (Index i = 0; i < block_inputs; ++i) {
          const Index place = (slots[entry] * block_inputs + i) * block_outputs;
          f(indices[entry] * block_inputs + i, output, place + output % block_outputs);
        }
      }
    }
  }
};

std::vector<float> SmallIntegers(Index count, Random& random) {
  std::vector<float> numbers(count);
  for (float& each : numbers) each = float(int(random() % 9) - 4);
  return numbers;
}

// The number of training steps with a wrong matmul. The sums are small integers, and so exact.
int CheckTraining(unsigned seed) {
  Random random(seed);
  int wrong = 0;
  for (const Index rows : {1, 3, 17, 33, 70, 130}) {
    for (int kind = 0; kind < 4; ++kind) {
      // The last kind is wide enough for the transposed matmul to be cut into parts.
      const Index columns = kind == 3 ? 2100 : 1 + random() % 90;
      const double densities[] = {0, 0.05, 0.3, 1};
      const double density = kind == 3 ? 0.1 : densities[random() % 4];
      const bool blocks = kind == 2;
      Trainable weight(columns, 1 + random() % 150, blocks ? 2 : 1, blocks ? 3 : 1, density,
                       random);
      const Pattern p = weight.View();
      const auto x = SmallIntegers(rows * p.inputs, random);
      const auto y = SmallIntegers(rows * p.outputs, random);
      const auto values = SmallIntegers(p.capacity * p.block_inputs * p.block_outputs, random);
      std::vector<float> got_x(x.size(), -1e9f), got_y(y.size(), -1e9f);
      std::vector<float> got_values(values.size(), -1e9f);
      const auto run = [&] {
        Forward(p, rows, x.data(), values.data(), got_y.data());
        Transposed(p, rows, y.data(), values.data(), got_x.data());
        Sampled(p, rows, x.data(), y.data(), got_values.data());
      };
      run();

      std::vector<float> want_x(x.size()), want_y(y.size()), want_values(values.size());
      weight.ForEachWeight([&](Index input, Index output, Index place) {
        for (Index row = 0; row < rows; ++row) {
          const Index in_x = row * p.inputs + input, in_y = row * p.outputs + output;
          want_y[in_y] += x[in_x] * values[place];
          want_x[in_x] += y[in_y] * values[place];
          want_values[place] += x[in_x] * y[in_y];
        }
      });
      const bool right = got_x == want_x && got_y == want_y && got_values == want_values;
      if (!right) std::printf("Wrong step: seed %u, %d rows, kind %d\n", seed, int(rows), kind);
      wrong += !right;

      for (auto& index : weight.indices) index = random() % 2 ? random() : columns;
      for (auto& slot : weight.slots) slot = random() % 2 ? random() : p.capacity;
      for (auto& offset : weight.offsets) offset = random() % 8 ? random() % p.capacity : random();
      run();
    }
  }
  return wrong;
}

}  // namespace

int main() {
  int wrong = 0;
  for (int rank = 0; const char* name = jaxsparse_instruction_set(rank); ++rank) {
    jaxsparse_configure(rank, 3);
    int theirs = 0;
    std::thread other([&] { theirs = Check(1) + Check(2) + CheckTraining(1); });
    const int ours = Check(3) + Check(4) + CheckTraining(2);
    other.join();
    std::printf("%s: %d wrong\n", name, ours + theirs);
    wrong += ours + theirs;
  }
  return wrong != 0;
}
