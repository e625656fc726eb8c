// Checks the kernels without Python, for an emulator or a sanitizer: `nox -s neon sanitizers`.
// Every array has its exact size, so that AddressSanitizer sees any read past its end.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "product.h"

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
    // Draws one output's weights for the inputs from `first` to `last`, which share a scale.
    const auto draw = [&](Index output, Index first, Index last) {
      scales.push_back(dtype == Dtype::kInt8 ? 0.25f * float(1 + random() % 3) : 0.25f);
      for (Index i = first; i < std::min(last, inputs) && output < outputs; ++i) {
        if (!std::bernoulli_distribution(density)(random)) continue;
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

}  // namespace

int main() {
  int wrong = 0;
  for (int rank = 0; const char* name = jaxsparse_instruction_set(rank); ++rank) {
    jaxsparse_configure(rank, 3);
    int theirs = 0;
    std::thread other([&] { theirs = Check(1) + Check(2); });
    const int ours = Check(3) + Check(4);
    other.join();
    std::printf("%s: %d wrong\n", name, ours + theirs);
    wrong += ours + theirs;
  }
  return wrong != 0;
}
