// 8-bit products for a drafter, where the processor has them. Its rounding never changes a token.
#pragma once
#include "matmul.h"

#if defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))
#define HAS_BYTE_PRODUCTS
#include <immintrin.h>

// The instructions want one side unsigned, so weights are stored with an offset.
#if defined(__AVX512VNNI__)
constexpr int kWeightOffset = 128;

inline Ints add_quads(Ints sums, Ints weights, Ints inputs) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)inputs);
}
#else
constexpr int kWeightOffset = 64;  // Seven bits, so that two products fit in sixteen.

inline Ints add_quads(Ints sums, Ints weights, Ints inputs) {
#if defined(__AVX512BW__)
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs);
  return sums + (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
#else
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs);
  return sums + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#endif
}
#endif

using Bytes = int8_t __attribute__((vector_size(kLanes)));

// Four neighbouring inputs, or their weights.
struct Quad {
  int8_t bytes[4];
};

struct Rounding {
  float scale;
  int32_t total;
};

// The sums are integers here, in the bits of floats, until `to_floats`.
template <int kRows>
[[gnu::always_inline]]
inline void add_line(Sums<kRows>& sums, Rows<Quad> x, int64_t k, const Quad* line) {
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) {
    const Ints quad = load<int32_t>(x[row] + k) - Ints{};
    sums[row][0] = (Floats)add_quads((Ints)sums[row][0], load<Ints>(line), quad);
    sums[row][1] = (Floats)add_quads((Ints)sums[row][1], load<Ints>(line + kLanes), quad);
  }
}

inline Rounding to_bytes(const float* x, Quad* quads, int64_t size) {
  Floats peaks = splat(1e-30f);
  along(size, [&](int64_t d, int n) {
    const Floats sizes = (Floats)((Bits)load(x + d, n) & 0x7fffffffu);
    peaks = select(sizes > peaks, sizes, peaks);
  });
  Rounding rounding{};
  for (int i = 0; i < kLanes; ++i) rounding.scale = std::max(rounding.scale, peaks[i] / 127);
  const float inverse = 1 / rounding.scale;
  Ints totals{};
  along(size, [&](int64_t d, int n) {
    const Ints whole = (Ints)(load(x + d, n) * inverse + kRounder) - (Ints)splat(kRounder);
    const Bytes bytes = __builtin_convertvector(whole, Bytes);
    std::memcpy(quads + d / 4, &bytes, n);
    totals += whole;
  });
  for (int i = 0; i < kLanes; ++i) rounding.total += totals[i];
  return rounding;
}

inline void to_floats(float* sums, Rounding input, const float* scales, int64_t size) {
  along(size, [&](int64_t d, int n) {
    const Ints whole = (Ints)load(sums + d, n) - kWeightOffset * input.total;
    store(sums + d, __builtin_convertvector(whole, Floats) * input.scale * load(scales + d, n), n);
  });
}

#else
constexpr int kWeightOffset = 0;  // Tells the caller that there are no such products.
#endif
