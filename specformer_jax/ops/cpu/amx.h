// Products on Intel's AMX, which multiplies tiles of 16 by 16 words. It reads the panels as they are.
//
// It has no float32 product. But a float is exactly the sum of three bfloat16 terms, and each term's
// product with a bfloat16 weight is exact. So a row of floats goes in as three rows, and loses nothing.
#pragma once
#include "matmul.h"

#if defined(__AMX_BF16__) && defined(__AMX_INT8__) && defined(__AVX512BF16__) && defined(__linux__)
#define HAS_AMX
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

constexpr int kTileSide = 16;
static_assert(kPanel == 2 * kTileSide);

// By the matrix alone, so that a row's result does not depend on its batch.
inline bool suits_amx(int64_t depth) {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  static const bool is_permitted = !syscall(SYS_arch_prctl, kRequestPermission, kTileData);
  return is_permitted && depth % kTileSide == 0;
}

// A word of an input whose every row is kTerms rows in memory, evenly spaced.
template <typename Word, int kTerms>
struct AmxWord {
  Word word;
};

template <typename Word, int kTerms>
inline constexpr int kTileRowsOf<AmxWord<Word, kTerms>, Word> = 2 * kTileSide / kTerms;

template <int kTerms, typename Word>
Rows<AmxWord<Word, kTerms>> for_amx(Rows<Word> terms) {
  return {reinterpret_cast<AmxWord<Word, kTerms>*>(terms.data), kTerms * terms.stride};
}

// Writes three rows of `terms`, the largest first. Each takes the next 8 bits of a float's 24.
inline void split(const float* x, Rows<Pair> terms, int64_t size) {
  along(size, [&](int64_t d, int n) {
    Floats rest = load(x + d, n);
    for (int term = 0; term < 3; ++term) {
      const Halves halves = __builtin_convertvector((Bits)rest >> 16, Halves);
      std::memcpy(terms[term] + d / 2, &halves, 2 * n);
      rest -= (Floats)((Bits)rest & 0xffff0000u);
    }
  });
}

// Registers 0 to 3 hold the sums, 4 and 5 the upper and lower inputs, and 6 and 7 the weights.
inline void shape_registers(int rows) {
  const int upper = std::min(rows, kTileSide), lower = rows - upper;
  const int heights[] = {upper, upper, lower, lower, upper, lower, kTileSide, kTileSide};
  struct {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t bytes[16] = {};
    uint8_t rows[16] = {};
  } shape;
  for (int i = 0; i < 8; ++i) shape.rows[i] = heights[i], shape.bytes[i] = heights[i] ? 4 * kTileSide : 0;
  asm volatile("ldtilecfg %0" : : "m"(shape) : "memory");  // GCC's intrinsic declares 8 of these bytes.
}

// A macro, since the registers' numbers must be literals.
#define ADD_PRODUCT(sums, inputs, weights)        \
  if constexpr (std::is_same_v<Word, Pair>) {     \
    _tile_dpbf16ps(sums, inputs, weights);        \
  } else {                                        \
    _tile_dpbsud(sums, inputs, weights);          \
  }

template <typename Word>
void amx_tile(int rows, Rows<Word> x, const Word* panel, int64_t depth, Rows<> sums, Prefetch ahead) {
  const bool has_lower = rows > kTileSide;
  _tile_zero(0); _tile_zero(1);
  if (has_lower) { _tile_zero(2); _tile_zero(3); }
  for (int64_t k = 0; k < depth; k += kTileSide, panel += kTileSide * kPanel) {
    if (ahead.step == kLineBytes) {
      for (int line = 0; line < kTileSide; ++line) {
        prefetch_line<kTileRows>({ahead.from + line * kLineBytes, ahead.step}, panel + line * kPanel);
      }
    } else {
      fetch<kIntoL2>(uintptr_t(ahead.from), kTileSide * ahead.step);
    }
    ahead.from += kTileSide * ahead.step;
    _tile_loadd(4, x[0] + k, 4 * x.stride);
    _tile_loadd(6, panel, kLineBytes);
    ADD_PRODUCT(0, 4, 6)
    _tile_loadd(7, panel + kTileSide, kLineBytes);
    ADD_PRODUCT(1, 4, 7)
    if (!has_lower) continue;
    _tile_loadd(5, x[kTileSide] + k, 4 * x.stride);
    ADD_PRODUCT(2, 5, 6)
    ADD_PRODUCT(3, 5, 7)
  }
  _tile_stored(0, sums[0], 4 * sums.stride);
  _tile_stored(1, sums[0] + kTileSide, 4 * sums.stride);
  if (!has_lower) return;
  _tile_stored(2, sums[kTileSide], 4 * sums.stride);
  _tile_stored(3, sums[kTileSide] + kTileSide, 4 * sums.stride);
}

// As in matmul.h. The tiles have one height, so that the registers are shaped once, and may overlap.
template <typename Word, int kTerms>
void tiles(int64_t rows, Rows<AmxWord<Word, kTerms>> x, const Word* panel, int64_t depth, Rows<> y,
           int columns, const Word* later) {
  const int count = ceil_div(rows, kTileRowsOf<AmxWord<Word, kTerms>, Word>), height = ceil_div(rows, count);
  shape_registers(kTerms * height);
  for (int t = 0; t < count; ++t) {
    const int64_t begin = std::min<int64_t>(t * height, rows - height);
    prefetch_outputs(y.from(begin), height);
    alignas(64) float sums[2 * kTileSide][kPanel];
    amx_tile<Word>(kTerms * height, {&x[begin]->word, x.stride / kTerms}, panel, depth, {sums[0], kPanel},
                   count == 1 ? just_ahead(panel, depth) : share_of(later, depth, t, count));
    for (int row = 0; row < height; ++row) {
      along(columns, [&](int64_t c, int n) {
        Floats total = load(sums[kTerms * row + kTerms - 1] + c);
        for (int term = kTerms - 2; term >= 0; --term) total += load(sums[kTerms * row + term] + c);
        store(y[begin + row] + c, total, n);
      });
    }
  }
}
#endif
