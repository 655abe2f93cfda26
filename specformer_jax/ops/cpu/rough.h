// 8-bit products for a drafter, where the processor has them. Its rounding never changes a token.
#pragma once
#include "matmul.h"

#if defined(__AVX512VNNI__)
#include <immintrin.h>

constexpr int kWeightOffset = 128;  // The instruction wants one side unsigned.

// Four neighbouring inputs, or their weights.
struct Quad {
  int8_t bytes[4];
};

struct Rounding {
  float scale;
  int32_t total;
};

// The sums are integers here, in the bits of floats, until `to_floats`.
inline void add_line(Floats (&sums)[2], const Quad* x, int64_t k, const Quad* line) {
  const __m512i quad = _mm512_set1_epi32(load<int32_t>(x + k));
  sums[0] = (Floats)_mm512_dpbusd_epi32((__m512i)sums[0], load<__m512i>(line), quad);
  sums[1] = (Floats)_mm512_dpbusd_epi32((__m512i)sums[1], load<__m512i>(line + kLanes), quad);
}

inline Rounding to_bytes(const float* x, Quad* quads, int64_t size) {
  Floats peaks = splat(1e-30f);
  along(size, [&](int64_t d, int n) { peaks = _mm512_max_ps(peaks, _mm512_abs_ps(load(x + d, n))); });
  const float scale = _mm512_reduce_max_ps(peaks) / 127;
  Ints total{};
  along(size, [&](int64_t d, int n) {
    const __m512i whole = _mm512_cvtps_epi32(load(x + d, n) * (1 / scale));
    const __m128i bytes = _mm512_cvtsepi32_epi8(whole);
    std::memcpy(quads + d / 4, &bytes, n);
    total += (Ints)whole;
  });
  return {scale, _mm512_reduce_add_epi32((__m512i)total)};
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
