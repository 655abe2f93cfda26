// To and from float16. Without F16C, subnormals go by integers, since XLA's threads flush them.
#pragma once
#include "rows.h"

#if defined(__F16C__)
#include <immintrin.h>
#endif

constexpr int kRebias = (127 - 15) << 23;

[[gnu::always_inline]] inline Floats load_float16s(const void* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#else
  const Bits halves = load_halves(static_cast<const uint16_t*>(from));
  const Ints size = (Ints)halves & 0x7fff, is_finite = size < 0x7c00;
  const Floats normal = (Floats)((size << 13) + kRebias + (~is_finite & kRebias));
  const Floats subnormal = __builtin_convertvector(size, Floats) * 0x1p-24f;
  return (Floats)((Bits)select(size < 0x400, subnormal, normal) | halves >> 15 << 31);
#endif
}

// The nearest. What is too large does not stay finite, so that it cannot pass unseen.
inline uint16_t to_float16(float x) {
#if defined(__F16C__)
  return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
#else
  const float size = std::abs(x);
  const uint32_t sign = std::signbit(x) << 15, bits = load<uint32_t>(&size);
  if (!(size < 65520)) return sign | 0x7c00;
  if (size < 0x1p-14f) return sign | std::lrint(size * 0x1p24f);
  return sign | (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13;
#endif
}
