// A product of two float matrices in 8 bits, for a head's forward and backward passes.
//
// Each side has a scale for every line along the depth, and is rounded up or down by chance. To the
// nearest, a gradient's many small entries would all be zero.
#pragma once
#include "linear.h"

#if defined(HAS_BYTE_PRODUCTS)
// One side of a product: [lines][depth] or [depth][lines]. The depth is a multiple of four.
struct Operand {
  const float* data;
  int64_t lines, depth;
  bool is_along_depth;
};

// Bytes stand for `offset` + value / scale, and the values reach `offset` - 2 or 126.
struct Format {
  int offset;
  float scale_for(float peak) const { return peak / (offset ? offset - 2 : 126); }

  // The chance comes from the value's own bits, so a run repeats itself.
  Ints round(Floats x) const {
    const Floats noise = __builtin_convertvector((Ints)((Bits)x * 0x9E3779B9u), Floats) * 0x1p-32f;
    return (Ints)(x + noise + kRounder) - (Ints)splat(kRounder) + offset;
  }
};

// `x` is [lines][depth].
inline void round_rows(Pool& pool, const Operand& x, Format format, Rows<Quad> quads, float* scales) {
  pool.for_each_row(x.lines, x.depth, [&](int64_t line) {
    const float* row = x.data + line * x.depth;
    const float inverse = 1 / (scales[line] = format.scale_for(peak_of(row, x.depth)));
    along(x.depth, [&](int64_t d, int n) {
      const Bytes bytes = __builtin_convertvector(format.round(load(row + d, n) * inverse), Bytes);
      std::memcpy(quads[line] + d / 4, &bytes, n);
    });
  });
}

// `x` is [depth][lines]. Both passes read it in long runs.
inline void round_columns(Pool& pool, const Operand& x, Format format, Quad* panels, float* scales) {
  constexpr int64_t kColumns = 256, kRun = 8;
  pool.for_each(ceil_div(x.lines, kColumns), [&](int64_t part) {
    const int64_t first = part * kColumns, count = std::min(kColumns, x.lines - first);
    Floats peaks[kColumns / kLanes];
    std::fill(std::begin(peaks), std::end(peaks), splat(kLeastPeak));
    for (int64_t k = 0; k < x.depth; ++k) {
      along(count, [&](int64_t c, int n) {
        peaks[c / kLanes] = larger_size(peaks[c / kLanes], load(x.data + k * x.lines + first + c, n));
      });
    }
    for (int64_t c = 0; c < count; ++c) scales[first + c] = format.scale_for(peaks[c / kLanes][c % kLanes]);
  });
  const int64_t words = x.depth / 4;
  pool.for_each(ceil_div(words, kRun), [&](int64_t run) {
    along(x.lines, [&](int64_t c, int n) {
      const Floats inverse = 1 / load(scales + c, n);
      for (int64_t k = run * kRun; k < std::min(words, (run + 1) * kRun); ++k) {
        Ints quads{};
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          quads |= (format.round(load(x.data + (4 * k + i) * x.lines + c, n) * inverse) & 255) << 8 * i;
        }
        std::memcpy(panels + (c / kPanel * words + k) * kPanel + c % kPanel, &quads, sizeof quads);
      }
    });
  });
}

inline int32_t total_of(const Quad* quads, int64_t words) {
  Ints totals{};
  along(words, [&](int64_t k, int n) {
    totals = add_quads(totals, Ints{} + 0x01010101, (Ints)load((const float*)quads + k, n));
  });
  return sum_lanes(totals);
}

inline void multiply_in_bytes(Pool& pool, const Operand& left, const Operand& right, Rows<> y) {
  const int64_t words = left.depth / 4;
  const int64_t lines = ceil_div(std::max(left.lines, right.lines), kPanel) * kPanel;
  thread_local Scratch scratch[3];
  const Rows<Quad> quads = scratch[0].rows<Quad>(left.lines, words);
  Quad *panels = scratch[1].rows<Quad>(lines, words).data, *other = scratch[2].rows<Quad>(lines, words).data;
  std::vector<float> left_scales(left.lines), right_scales(right.lines);

  if (left.is_along_depth) {
    round_rows(pool, left, {0}, quads, left_scales.data());
  } else {
    round_columns(pool, left, {0}, other, left_scales.data());
    pool.for_each_row(left.lines, words, [&](int64_t row) {
      const Quad* column = other + row / kPanel * words * kPanel + row % kPanel;
      for (int64_t k = 0; k < words; ++k) quads[row][k] = column[k * kPanel];
    });
  }
  if (right.is_along_depth) {
    round_rows(pool, right, {kWeightOffset}, {other, words}, right_scales.data());
    pack(pool, (const uint32_t*)other, (uint32_t*)panels, right.lines, words);
  } else {
    round_columns(pool, right, {kWeightOffset}, panels, right_scales.data());
  }
  multiply_quads(pool, quads, left.lines, panels, words, y, right.lines);
  pool.for_each_row(left.lines, right.lines, [&](int64_t row) {
    to_floats(y[row], {left_scales[row], total_of(quads[row], words)}, right_scales.data(), right.lines);
  });
}
#endif
