// The vector operations that differ between instruction sets. The build defines one of
// JAXSPARSE_AVX512, JAXSPARSE_AVX2, JAXSPARSE_NEON and JAXSPARSE_PORTABLE. Each section gives:
//
//   Vec                      kLanes floats, with the compiler's own +, * and [].
//   Widen(values)            The next kLanes values, as floats.
//   Gather(x, at, last)      x at the next kLanes indices, each clipped to `last`.
//   Expand(values, bits, f)  Calls f(j, vector) for each vector of a word's 64 weights, with zeros
//                            for the pruned ones. It reads no further than values + 64.
//   kPhases<T>               Expand deals each run of kPhases * kLanes weights out to kPhases
//                            vectors in turn, where that is quicker than keeping their order.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(JAXSPARSE_AVX512) || defined(JAXSPARSE_AVX2)
// GCC 12 warns of the registers that its own header leaves undefined on purpose.
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(JAXSPARSE_NEON)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

// Unnamed, so that the linker never gives one instruction set's code to another.
namespace {

enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};
using Int8 = std::int8_t;

// Expand multiplies values by this. An int8 in the top byte of its lane needs no sign extension.
template <typename T>
constexpr float kGain = std::is_same_v<T, Int8> ? 0x1p24f : 1;

template <typename To>
INLINE To Read(const void* from) {
  To result;
  std::memcpy(&result, from, sizeof result);
  return result;
}

INLINE int Count(std::uint64_t bits) { return __builtin_popcountll(bits); }

#if defined(JAXSPARSE_AVX2) || defined(JAXSPARSE_NEON)
// For each mask of kMaskBits bits, the byte shuffle that moves packed values of kFrom bytes into
// the top of their lanes of kTo bytes. An index of 0x80 gives zero.
template <int kMaskBits, int kFrom, int kTo>
struct Shuffles {
  alignas(32) std::uint8_t of[1 << kMaskBits][kMaskBits * kTo] = {};
  constexpr Shuffles() {
    for (int mask = 0; mask < 1 << kMaskBits; ++mask) {
      for (int lane = 0, next = 0; lane < kMaskBits; ++lane) {
        for (int byte = 0; byte < kTo; ++byte) {
          of[mask][lane * kTo + byte] = (mask >> lane & 1) && byte >= kTo - kFrom ? next++ : 0x80;
        }
      }
    }
  }
};
template <int kMaskBits, int kFrom, int kTo>
constexpr Shuffles<kMaskBits, kFrom, kTo> kShuffles;
#endif

#if defined(JAXSPARSE_AVX512)

constexpr int kLanes = 16;
using Vec = float __attribute__((vector_size(64)));

INLINE Vec Widen(const BFloat16* values) {
  return Vec(_mm512_slli_epi32(_mm512_cvtepu16_epi32(Read<__m256i>(values)), 16));
}
INLINE Vec Widen(const Float16* values) { return _mm512_cvtph_ps(Read<__m256i>(values)); }
INLINE Vec Widen(const Int8* values) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(Read<__m128i>(values)));
}

INLINE Vec Gather(const float* x, const std::uint16_t* indices, std::uint16_t last) {
  const __m256i inside = _mm256_min_epu16(Read<__m256i>(indices), _mm256_set1_epi16(last));
  return _mm512_i32gather_ps(_mm512_cvtepu16_epi32(inside), x, 4);
}

template <typename T>
constexpr int kPhases = std::is_same_v<T, Float16> ? 1 : 4 / sizeof(T);

// Loads and then expands in place. On Zen, expanding from memory is slow, and expanding into
// another register waits for that register's last value.
template <typename T, typename Mask>
INLINE __m512i ExpandLanes(const T* values, Mask mask) {
  __m512i v = Read<__m512i>(values);
  if constexpr (sizeof(T) == 4) asm("vpexpandd %0, %0%{%1%}%{z%}" : "+v"(v) : "Yk"(mask));
  if constexpr (sizeof(T) == 2) asm("vpexpandw %0, %0%{%1%}%{z%}" : "+v"(v) : "Yk"(mask));
  if constexpr (sizeof(T) == 1) asm("vpexpandb %0, %0%{%1%}%{z%}" : "+v"(v) : "Yk"(mask));
  return v;
}

template <typename T, typename F>
INLINE void Expand(const T* values, const std::uint64_t* bits, F use) {
  using Mask = std::conditional_t<sizeof(T) == 4, __mmask16,
                                  std::conditional_t<sizeof(T) == 2, __mmask32, __mmask64>>;
  UNROLL
  for (int j = 0; j < int{sizeof(T)}; ++j) {
    const Mask mask = Read<Mask>(reinterpret_cast<const char*>(bits) + j * sizeof(Mask));
    const __m512i v =
        ExpandLanes(values + Count(*bits & ((1ull << j * 8 * sizeof(Mask)) - 1)), mask);
    if constexpr (std::is_same_v<T, float>) {
      use(j, Vec(v));
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      use(2 * j, Vec(_mm512_slli_epi32(v, 16)));
      use(2 * j + 1, Vec(v & _mm512_set1_epi32(0xffff0000)));
    } else if constexpr (std::is_same_v<T, Float16>) {
      use(2 * j, _mm512_cvtph_ps(_mm512_castsi512_si256(v)));
      use(2 * j + 1, _mm512_cvtph_ps(_mm512_extracti64x4_epi64(v, 1)));
    } else {
      const __m512i second = _mm512_set4_epi32(0x0d808080, 0x09808080, 0x05808080, 0x01808080);
      const __m512i third = _mm512_set4_epi32(0x0e808080, 0x0a808080, 0x06808080, 0x02808080);
      use(0, _mm512_cvtepi32_ps(_mm512_slli_epi32(v, 24)));
      use(1, _mm512_cvtepi32_ps(_mm512_shuffle_epi8(v, second)));
      use(2, _mm512_cvtepi32_ps(_mm512_shuffle_epi8(v, third)));
      use(3, _mm512_cvtepi32_ps(v & _mm512_set1_epi32(0xff000000)));
    }
  }
}

#else

#if defined(JAXSPARSE_AVX2)

constexpr int kLanes = 8;
using Vec = float __attribute__((vector_size(32)));

INLINE Vec Widen(const BFloat16* values) {
  return Vec(_mm256_slli_epi32(_mm256_cvtepu16_epi32(Read<__m128i>(values)), 16));
}
INLINE Vec Widen(const Float16* values) { return _mm256_cvtph_ps(Read<__m128i>(values)); }
INLINE Vec Widen(const Int8* values) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(Read<long long>(values))));
}

// Eight loads are quicker than the gather instruction, which Zen 3 and older run as microcode.
INLINE Vec Gather(const float* x, const std::uint16_t* indices, std::uint16_t last) {
  const __m128i inside = _mm_min_epu16(Read<__m128i>(indices), _mm_set1_epi16(last));
  const auto four = [&](std::uint64_t at) INLINE_LAMBDA {
    return __m128{x[at & 0xffff], x[std::uint32_t(at) >> 16], x[at >> 32 & 0xffff], x[at >> 48]};
  };
  return _mm256_set_m128(four(_mm_extract_epi64(inside, 1)), four(_mm_cvtsi128_si64(inside)));
}

INLINE Vec ExpandLanes(const float* values, unsigned mask) {
  const __m256i lanes =
      _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(Read<long long>(kShuffles<8, 1, 1>.of[mask])));
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(Read<Vec>(values), lanes), Vec{}, Vec(lanes));
}
INLINE Vec ExpandLanes(const BFloat16* values, unsigned mask) {
  const __m256i both = _mm256_broadcastsi128_si256(Read<__m128i>(values));
  return Vec(_mm256_shuffle_epi8(both, Read<__m256i>(kShuffles<8, 2, 4>.of[mask])));
}
INLINE Vec ExpandLanes(const Float16* values, unsigned mask) {
  return _mm256_cvtph_ps(
      _mm_shuffle_epi8(Read<__m128i>(values), Read<__m128i>(kShuffles<8, 2, 2>.of[mask])));
}
INLINE Vec ExpandLanes(const Int8* values, unsigned mask) {
  const __m256i all = _mm256_set1_epi64x(Read<long long>(values));
  const __m256i top = _mm256_shuffle_epi8(all, Read<__m256i>(kShuffles<8, 1, 4>.of[mask]));
  return _mm256_cvtepi32_ps(top);
}

#elif defined(JAXSPARSE_NEON)

constexpr int kLanes = 4;
using Vec = float __attribute__((vector_size(16)));

template <typename T>
INLINE Vec ExpandLanes(const T* values, unsigned mask) {
  uint8x16_t packed;
  if constexpr (sizeof(T) == 4) packed = Read<uint8x16_t>(values);
  if constexpr (sizeof(T) == 2) packed = uint8x16_t(vdupq_n_u64(Read<std::uint64_t>(values)));
  if constexpr (sizeof(T) == 1) packed = uint8x16_t(vdupq_n_u32(Read<std::uint32_t>(values)));
  // Clang's loads are macros, which would split the templates' arguments without the parentheses.
  if constexpr (std::is_same_v<T, Float16>) {
    const uint8x8_t halves = vqtbl1_u8(packed, vld1_u8((kShuffles<4, 2, 2>.of[mask])));
    return Vec(vcvt_f32_f16(float16x4_t(halves)));
  } else {
    const uint8x16_t top = vqtbl1q_u8(packed, vld1q_u8((kShuffles<4, sizeof(T), 4>.of[mask])));
    return sizeof(T) == 1 ? Vec(vcvtq_f32_s32(int32x4_t(top))) : Vec(top);
  }
}

template <typename T>
INLINE Vec Widen(const T* values) {
  return ExpandLanes(values, 0b1111) * (1 / kGain<T>);
}

#else

constexpr int kLanes = 4;
using Vec = float __attribute__((vector_size(16)));

INLINE float ToFloat(float value) { return value; }
INLINE float ToFloat(Int8 value) { return value; }
INLINE float ToFloat(BFloat16 value) {
  const std::uint32_t bits = std::uint32_t(value) << 16;
  return Read<float>(&bits);
}
INLINE float ToFloat(Float16 value) {
  // No step makes a subnormal float, which XLA's threads would flush to zero.
  const std::uint32_t size = std::uint32_t(value) & 0x7fff;
  const std::uint32_t bits = (size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
  const float magnitude = size < 0x400 ? float(size) * 0x1p-24f : Read<float>(&bits);
  return std::uint32_t(value) & 0x8000 ? -magnitude : magnitude;
}

template <typename T>
INLINE Vec Widen(const T* values) {
  return Vec{ToFloat(values[0]), ToFloat(values[1]), ToFloat(values[2]), ToFloat(values[3])};
}

#endif

#if !defined(JAXSPARSE_AVX2)
INLINE Vec Gather(const float* x, const std::uint16_t* indices, std::uint16_t last) {
  const auto at = [&](int lane) { return x[indices[lane] < last ? indices[lane] : last]; };
  return Vec{at(0), at(1), at(2), at(3)};
}
#endif

template <typename T>
constexpr int kPhases = 1;

// The portable section has no ExpandLanes: without a byte shuffle, expanding never pays.
template <typename T, typename F>
INLINE void Expand(const T* values, const std::uint64_t* bits, F use) {
  UNROLL
  for (int j = 0; j < 64 / kLanes; ++j) {
    const unsigned byte = reinterpret_cast<const std::uint8_t*>(bits)[j * kLanes / 8];
    const unsigned mask = byte >> j * kLanes % 8 & ((1 << kLanes) - 1);
    use(j, ExpandLanes(values, mask));
    // NEON has no quick popcount, so the constant lists those of 0 to 15.
    values += kLanes == 4 ? 0x4332322132212110 >> 4 * mask & 15 : Count(mask);
  }
}

#endif

#if defined(JAXSPARSE_PORTABLE)
constexpr bool kCanExpand = false;
#else
constexpr bool kCanExpand = true;
#endif

// The rest is the same everywhere.

INLINE Vec Widen(const float* values) { return Read<Vec>(values); }
INLINE void Store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

template <int kHalf, int... kLane>
INLINE Vec Zip(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...);
#else
  using Lanes = int __attribute__((vector_size(sizeof(Vec))));
  return __builtin_shuffle(a, b, Lanes{(kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

// Interleaves the first halves of two vectors, or their second halves.
template <int kHalf>
INLINE Vec Zip(Vec a, Vec b) {
  return Zip<kHalf>(a, b, std::make_integer_sequence<int, kLanes>());
}

}  // namespace
