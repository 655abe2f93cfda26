// Integer products with a quantised panel. Activations are rounded to 8 bits, with a scale for each 32.
//
// A group's sum is exact, and the groups are added in order. So a row depends on no other row.
// A group's codes are unpacked once into registers, and all rows pass by them.
#pragma once
#include "int8.h"
#include "quantized.h"

// The rows of one pass over a panel. Their sums stay in L1, and their inputs in L2.
constexpr int kMostRows = 64;

#if defined(HAS_BYTE_PRODUCTS)
constexpr int kVectorsAtOnce = kRegisters == 32 ? 2 : 1;

// An input is `scale * (byte + centre)`.
struct RoundedGroup {
  Quad quads[kQuads];
  float scale, centre;
  // Of the bytes: of each half if the weights have a scale for each, and of all.
  float half_totals[2], total;
};

inline float largest(__m256 x) {
  x = _mm256_max_ps(x, _mm256_permute2f128_ps(x, x, 1));
  x = _mm256_max_ps(x, _mm256_permute_ps(x, 0x4e));
  return _mm256_max_ps(x, _mm256_permute_ps(x, 0xb1))[0];
}

// In AVX2, which has a quick way from integers to bytes, even where vectors are wider.
// With `centres`, the bytes span just the group's range, which an outlier makes lopsided.
inline void round_group(const float* x, RoundedGroup& group, bool centres) {
  __m256 highs = _mm256_set1_ps(kLeastPeak), lows{}, damage{};
  for (int i = 0; i < kGroup; i += 8) {
    const __m256 v = load<__m256>(x + i);
    highs = _mm256_max_ps(highs, v), lows = _mm256_min_ps(lows, v), damage += v * 0;
  }
  const float above = largest(highs), below = largest(-lows);
  const bool is_damaged = _mm256_movemask_ps(_mm256_cmp_ps(damage, damage, _CMP_UNORD_Q));
  const float peak = is_damaged ? NAN : centres ? (above + below) / 2 : std::max(above, below), inverse = 127 / peak;
  group.scale = peak / 127, group.centre = centres ? 127 - std::rint(below * inverse) : 0;
  __m256i whole[4];
  for (int i = 0; i < 4; ++i) whole[i] = _mm256_cvtps_epi32(load<__m256>(x + 8 * i) * inverse - group.centre);
  __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(whole[0], whole[1]), _mm256_packs_epi32(whole[2], whole[3]));
  bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  std::memcpy(group.quads, &bytes, sizeof bytes);
  const __m256i eights = _mm256_sad_epu8(bytes ^ _mm256_set1_epi8(-128), __m256i{});
  for (int half = 0; half < 2; ++half) group.half_totals[half] = eights[2 * half] + eights[2 * half + 1] - 16 * 128;
  group.total = group.half_totals[0] + group.half_totals[1];
}

#if defined(__AVX512VNNI__)
constexpr int kWidestCodes = 8;

// The products of kCount quads of codes and inputs, added up.
template <int kBits, int kCount>
[[gnu::always_inline]] inline Ints dot(const Bits* codes, const Quad* inputs) {
  Ints sums{};
#pragma GCC unroll 8
  for (int i = 0; i < kCount; ++i) sums = add_quads(sums, (Ints)codes[i], broadcast(inputs + i));
  return sums;
}
#else
constexpr int kWidestCodes = 7;

// Pairs of products are added in 16 bits for as long as they cannot overflow.
template <int kBits, int kCount>
[[gnu::always_inline]] inline Ints dot(const Bits* codes, const Quad* inputs) {
  constexpr int kRun = std::min(kCount, 1 << (kWidestCodes - kBits));
  Ints sums{};
#pragma GCC unroll 8
  for (int first = 0; first < kCount; first += kRun) {
    Shorts pairs{};
#pragma GCC unroll 8
    for (int i = first; i < first + kRun; ++i) {
      pairs += multiply_pairs((Ints)codes[i], broadcast(inputs + i));
      asm("" : "+v"(pairs));  // Or GCC takes all products first, and runs out of registers.
    }
    sums += add_pairs(pairs);
  }
  return sums;
}
#endif

// What one group of a panel holds, for kVectorsAtOnce vectors of its columns. The zero is in the offsets.
template <int kScales>
struct Unpacked {
  Codes codes[kVectorsAtOnce];
  Scaling scalings[kVectorsAtOnce][kScales];
};

// Of each column's weights in a group. Small codes can first be added as bytes.
template <int kBits>
[[gnu::always_inline]] inline Floats weight_sums(const Codes& codes, Scaling by) {
  constexpr int kCount = kBits <= 5 ? 1 : kQuads;
  Bits folded[kCount] = {};
  Quad ones[kCount];
#pragma GCC unroll 8
  for (int i = 0; i < kQuads; ++i) folded[i % kCount] += codes.quads[i], ones[i % kCount] = {1, 1, 1, 1};
  return __builtin_convertvector(dot<kBits, kCount>(folded, ones), Floats) * by.scale + by.offset * kGroup;
}

template <int kBits, bool kCentred, int kScales>
[[gnu::always_inline]]
inline void add_group(const Unpacked<kScales>& weights, const RoundedGroup* x, int rows, float* sums) {
  constexpr int kCount = kQuads / kScales;
  Floats totals[kVectorsAtOnce];
#pragma GCC unroll 2
  for (int v = 0; kCentred && v < kVectorsAtOnce; ++v) totals[v] = weight_sums<kBits>(weights.codes[v], weights.scalings[v][0]);
  for (const RoundedGroup* end = x + rows; x < end; ++x, sums += kPanel) {
    Floats values[kVectorsAtOnce];  // Stored last, so that the vectors can share their loads of `x`.
#pragma GCC unroll 2
    for (int v = 0; v < kVectorsAtOnce; ++v) {
      Floats value;
#pragma GCC unroll 2
      for (int half = 0; half < kScales; ++half) {
        const Ints whole = dot<kBits, kCount>(weights.codes[v].quads + half * kCount, x->quads + half * kCount);
        const Scaling& by = weights.scalings[v][half];
        const float total = kScales == 1 ? x->total : x->half_totals[half];
        value = half ? value + by.offset * total : by.offset * total;
        value += by.scale * __builtin_convertvector(whole, Floats);
      }
      if (kCentred) value += totals[v] * x->centre;
      values[v] = load(sums + v * kLanes) + value * x->scale;
    }
#pragma GCC unroll 2
    for (int v = 0; v < kVectorsAtOnce; ++v) store(sums + v * kLanes, values[v]);
  }
}

// `x` is [groups][rows]. kScales is how many scales a group has.
template <int kBits, int kScales, bool kCentred>
[[gnu::noinline]] void multiply_panel(const RoundedGroup* x, int rows, Panel panel, Rows<> y) {
  alignas(64) float sums[kMostRows][kPanel];
  std::fill_n(sums[0], rows * kPanel, 0.f);
  prefetch_outputs(y, rows);
  const Part part = panel.part;  // A copy, which the stores cannot alias.
  const Floats zero = splat(part.zero);
  start_stream(panel.data, part.panel_bytes(), kAheadBytes);
  for_each_group(part, panel.data, [&](int64_t index, Group group) __attribute__((always_inline)) {
    fetch<kIntoL1>(uintptr_t(group.data) + kAheadBytes, (kBits + 1) * kLineBytes);
#pragma GCC unroll 2
    for (int first = 0; first < 2; first += kVectorsAtOnce) {
      Unpacked<kScales> weights;
#pragma GCC unroll 2
      for (int v = 0; v < kVectorsAtOnce; ++v) {
        weights.codes[v] = load_codes<kBits>(group.lines(first + v));
#pragma GCC unroll 2
        for (int half = 0; half < kScales; ++half) {
          const Scaling by = group.scaling(first + v, half);
          weights.scalings[v][half] = {by.scale, by.offset - zero * by.scale};
        }
      }
      if constexpr (kBits <= kWidestCodes) {
        add_group<kBits, kCentred>(weights, x + index * rows, rows, sums[0] + first * kLanes);
      } else {  // Products of whole bytes would saturate, so each is two of four bits.
        Unpacked<kScales> high = weights;
#pragma GCC unroll 2
        for (int v = 0; v < kVectorsAtOnce; ++v) {
#pragma GCC unroll 8
          for (int i = 0; i < kQuads; ++i) {
            high.codes[v].quads[i] = weights.codes[v].quads[i] >> 4 & 0x0f0f0f0f;
            weights.codes[v].quads[i] &= 0x0f0f0f0f;
          }
          for (Scaling& by : high.scalings[v]) by.scale *= 16;
          for (Scaling& by : weights.scalings[v]) by.offset = Floats{};
        }
        add_group<4, kCentred>(high, x + index * rows, rows, sums[0] + first * kLanes);
        add_group<4, kCentred>(weights, x + index * rows, rows, sums[0] + first * kLanes);
      }
    }
  });
  for (int row = 0; row < rows; ++row) {
    along(panel.columns, [&](int64_t c, int n) { store(y[row] + c, load(sums[row] + c), n); });
  }
}

// Centring costs a little time. K types go without, since llama.cpp's scale for each 256 is far coarser.
inline bool wants_centred_inputs(const QuantizedPanels& matrix) {
  const Part* parts = matrix.parts();
  return std::none_of(parts, parts + matrix.part_count, [](const Part& part) { return part.group_scales; });
}

inline void multiply_panel(const RoundedGroup* x, int rows, Panel panel, Rows<> y, bool is_centred) {
  if (panel.part.group_scales == 2) return multiply_panel<6, 2, false>(x, rows, panel, y);
  with_bits(panel.part.bits, [&](auto bits) {
    is_centred ? multiply_panel<bits, 1, true>(x, rows, panel, y) : multiply_panel<bits, 1, false>(x, rows, panel, y);
  });
}

#endif
