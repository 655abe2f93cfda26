// 8-bit products with one scale for a whole row, for heads and training. That is too coarse for a target.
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

#if defined(__AVX512BW__)
inline Shorts multiply_pairs(Ints weights, Ints inputs) {
  return (Shorts)_mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs);
}
inline Ints add_pairs(Shorts x) { return (Ints)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1)); }
#else
inline Shorts multiply_pairs(Ints weights, Ints inputs) {
  return (Shorts)_mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs);
}
inline Ints add_pairs(Shorts x) { return (Ints)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1)); }
#endif

inline Ints add_quads(Ints sums, Ints weights, Ints inputs) {
  return sums + add_pairs(multiply_pairs(weights, inputs));
}
#endif

// Four neighbouring inputs, or their weights.
struct Quad {
  int8_t bytes[4];
};

inline Ints broadcast(const Quad* quad) { return load<int32_t>(quad) - Ints{}; }

// Without VNNI a product needs registers of its own, and AVX2 has few.
template <>
inline constexpr int kTileRowsOf<Quad, Quad> = kRegisters == 32 ? kTileRows : 4;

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
    const Ints quad = broadcast(x[row] + k);
    sums[row][0] = (Floats)add_quads((Ints)sums[row][0], load<Ints>(line), quad);
    sums[row][1] = (Floats)add_quads((Ints)sums[row][1], load<Ints>(line + kLanes), quad);
  }
}

constexpr float kLeastPeak = 1e-30f;

// Compared by their bits, so that a NaN is the largest and is not lost.
inline Floats larger_size(Floats peaks, Floats x) {
  const Ints sizes = (Ints)x & 0x7fffffff;
  return select(sizes > (Ints)peaks, (Floats)sizes, peaks);
}

inline float peak_of(const float* x, int64_t size) {
  Floats peaks = splat(kLeastPeak);
  along(size, [&](int64_t d, int n) { peaks = larger_size(peaks, load(x + d, n)); });
  int32_t bits = 0;
  for (int i = 0; i < kLanes; ++i) bits = std::max(bits, ((Ints)peaks)[i]);
  return load<float>(&bits);
}

inline Rounding to_bytes(const float* x, Quad* quads, int64_t size) {
  Rounding rounding{peak_of(x, size) / 127};
  const float inverse = 1 / rounding.scale;
  Ints totals{};
  along(size, [&](int64_t d, int n) {
    const Ints whole = (Ints)(load(x + d, n) * inverse + kRounder) - (Ints)splat(kRounder);
    const Bytes bytes = __builtin_convertvector(whole, Bytes);
    std::memcpy(quads + d / 4, &bytes, n);
    totals += whole;
  });
  rounding.total = sum_lanes(totals);
  return rounding;
}

inline void to_floats(float* sums, Rounding input, const float* scales, int64_t size) {
  along(size, [&](int64_t d, int n) {
    const Ints whole = (Ints)load(sums + d, n) - kWeightOffset * input.total;
    store(sums + d, __builtin_convertvector(whole, Floats) * input.scale * load(scales + d, n), n);
  });
}

// `matmul` by the fastest instructions. See products.cc.
void multiply_quads(Pool& pool, Rows<Quad> x, int64_t rows, const Quad* matrix, int64_t depth, Rows<> y,
                    int64_t columns);

#else
constexpr int kWeightOffset = 0;  // Tells the caller that there are no such products.
#endif
