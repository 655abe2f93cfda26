// Weights of bfloat16 in twelve bits each, with nothing lost, so that a step reads a quarter less.
//
// Nearly all of a column's weights are within sixteen powers of two of its largest, and need only
// four bits of exponent beside the column's scale. The smaller ones, about one in 10,000, are listed.
#pragma once
#include "matmul.h"

// AMD unpacks on pipes that do not multiply. With AVX2 there are too few registers for both.
#if defined(__SSE4A__) && defined(__AVX512F__)
constexpr bool kHasTwelveBits = true;
#else
constexpr bool kHasTwelveBits = false;
#endif

// Four neighbouring inputs' weights. A line of these is three vectors of pairs, which lack the high
// bits of their exponents. A fourth vector is spread over those bits.
struct Twelves {
  uint16_t halves[3];
};

constexpr uint32_t kCodeBits = 0x87ff87ff;
// What the code 0 stands for, as a float and twice in bfloat16. It takes a listed weight's place.
constexpr float kLeastCode = 0x1p-15f;
constexpr uint32_t kLeastPair = 0x38003800;

struct SmallWeight {
  int32_t place;  // input * kPanel + column
  float value;
};

// What a panel has beside its lines.
struct PanelScales {
  float scales[kPanel];
  int64_t count;
  SmallWeight small[];

  // So that most of a column is larger than `kLeastCode`, which then costs its sums no precision.
  static int64_t most_small(int64_t inputs) { return inputs / 8; }
  static int64_t floats(int64_t inputs) { return kPanel + 2 + 2 * most_small(inputs); }
  static PanelScales& of(const float* all, int64_t inputs, int64_t column) {
    return *(PanelScales*)(all + column / kPanel * floats(inputs));
  }
};

// A line as two lines of pairs, in units of the columns' scales. Instructions with three operands
// would be fewer, but take the register ports that the products need.
[[gnu::always_inline]] inline void unpack(const Twelves* line, Bits (&pairs)[4]) {
  const Bits* stored = reinterpret_cast<const Bits*>(line);
  const Bits a = load<Bits>(stored), b = load<Bits>(stored + 1), c = load<Bits>(stored + 2);
  const Bits d = (a >> 11 & 0x000f000f) | (b >> 7 & 0x00f000f0) | (c >> 3 & 0x07000700) | (c << 1 & 0x80008000);
  pairs[0] = (a & kCodeBits) + kLeastPair, pairs[1] = (b & kCodeBits) + kLeastPair;
  pairs[2] = (c & kCodeBits) + kLeastPair, pairs[3] = d + kLeastPair;
}

inline void store_codes(Twelves* line, Bits a, Bits b, Bits c, Bits d) {
  const Bits stored[] = {a | (d & 0x000f000f) << 11, b | (d & 0x00f000f0) << 7,
                         c | (d & 0x07000700) << 3 | (d & 0x80008000) >> 1};
  std::memcpy(line, stored, sizeof stored);
}

template <>
inline constexpr int kTileRowsOf<float, Twelves> = 10;

template <int kRows>
[[gnu::always_inline]]
inline void add_line(Sums<kRows>& sums, Rows<> x, int64_t k, const Twelves* line) {
  Bits pairs[4];
  unpack(line, pairs);
  add_line(sums, x, 2 * k, reinterpret_cast<const Pair*>(pairs));
  add_line(sums, x, 2 * k + 1, reinterpret_cast<const Pair*>(pairs + 2));
}

// Turns a panel's products with its codes into those with its weights. A listed weight's term is
// rounded as if that weight were `kLeastCode`.
inline void scale_and_correct(const PanelScales& panel, Rows<> x, int64_t rows, Rows<> y, int columns) {
  for (int64_t row = 0; row < rows; ++row) {
    along(columns, [&](int64_t c, int n) { store(y[row] + c, load(y[row] + c, n) * load(panel.scales + c), n); });
  }
  for (int64_t i = 0; i < panel.count; ++i) {
    const uint32_t input = panel.small[i].place / kPanel, column = panel.small[i].place % kPanel;
    const float taken = kLeastCode * panel.scales[column], due = panel.small[i].value;
    for (int64_t row = 0; row < rows; ++row) {
      y[row][column] = std::fma(x[row][input], due, std::fma(x[row][input], -taken, y[row][column]));
    }
  }
}

inline void multiply_twelves(Pool& pool, Rows<> x, int64_t rows, const Twelves* panels, const float* scales,
                             int64_t inputs, Rows<> y, int64_t outputs) {
  for_each_panel(pool, rows, kTileRowsOf<float, Twelves>, outputs,
                 [&](int64_t first, int64_t count, int64_t column, int columns) {
    const PanelScales& own = PanelScales::of(scales, inputs, column);
    fetch<kIntoL2>(uintptr_t(&own), 2 * kLineBytes);
    const Twelves* panel = panels + column * inputs / 4;
    tiles(count, x.from(first), panel, inputs / 4, y.from(first, column), columns, panel + inputs / 4 * kPanel);
    scale_and_correct(own, x.from(first), count, y.from(first, column), columns);
  });
}

inline void widen_column(const Twelves* panels, const float* scales, int64_t inputs, int64_t column, float* y) {
  const PanelScales& panel = PanelScales::of(scales, inputs, column);
  const Twelves* line = panels + column / kPanel * inputs / 4 * kPanel;
  const int c = column % kPanel;
  for (int64_t i = 0; i < inputs; i += 4, line += kPanel) {
    Bits pairs[4];
    unpack(line, pairs);
    const uint32_t own[] = {pairs[c / kLanes][c % kLanes], pairs[2 + c / kLanes][c % kLanes]};
    widen(reinterpret_cast<const uint16_t*>(own), y + i, 4);
  }
  for (int64_t i = 0; i < inputs; ++i) y[i] *= panel.scales[c];
  for (int64_t i = 0; i < panel.count; ++i) {
    if (panel.small[i].place % kPanel == c) y[panel.small[i].place / kPanel] = panel.small[i].value;
  }
}

// The bfloat16 bits of `kLeastCode` times a scale. They are negative for a column of zeros.
inline int16_t least_bits(float scale) { return (load<int32_t>(&scale) >> 16) - (15 << 7); }

// Fills zeroed `scales` from bfloat16 [columns][inputs]. False: the matrix does not suit this format.
inline bool find_scales(Pool& pool, const uint16_t* weights, float* scales, int64_t columns, int64_t inputs) {
  std::atomic<bool> suits{true};
  pool.for_each(ceil_div(columns, kPanel), [&](int64_t index) {
    PanelScales& panel = PanelScales::of(scales, inputs, index * kPanel);
    for (int c = 0; c < std::min<int64_t>(kPanel, columns - index * kPanel) && suits; ++c) {
      const uint16_t* column = weights + (index * kPanel + c) * inputs;
      const auto sizes = [&](int64_t i, int n) { return (Ints)load_halves(column + i, n) & 0x7fff; };
      Ints peaks{};
      along(inputs, [&](int64_t i, int n) { peaks = peaks > sizes(i, n) ? peaks : sizes(i, n); });
      int32_t peak = 0;
      for (int lane = 0; lane < kLanes; ++lane) peak = std::max(peak, peaks[lane]);
      if (peak >> 7 == 255) suits = false;  // It is not finite.
      const int32_t scale = peak ? std::max(peak >> 7, 16) << 23 : 0;
      const int32_t least = least_bits(panel.scales[c] = load<float>(&scale));
      along(inputs, [&](int64_t first, int n) {
        if (!any(sizes(first, n) < least)) return;
        for (int64_t i = first; i < first + n; ++i) {
          if ((column[i] & 0x7fff) >= least) continue;
          if (panel.count == PanelScales::most_small(inputs)) return void(suits = false);
          const uint32_t bits = uint32_t(column[i]) << 16;
          panel.small[panel.count++] = {int32_t(i * kPanel + c), load<float>(&bits)};
        }
      });
    }
  });
  return suits;
}

inline void pack_twelves(Pool& pool, const uint16_t* weights, const float* scales, Twelves* panels,
                         int64_t columns, int64_t inputs) {
  pool.for_each(ceil_div(columns, kPanel), [&](int64_t index) {
    thread_local Scratch scratch;
    const Bits* pairs = (Bits*)scratch.rows(1, inputs / 2 * kPanel).data;
    pack(Pool::alone(), (const uint32_t*)(weights + index * kPanel * inputs), (uint32_t*)pairs,
         std::min<int64_t>(kPanel, columns - index * kPanel), inputs / 2);
    Shorts least[2];
    for (int i = 0; i < 2 * kPanel; ++i) {
      least[i / kPanel][i % kPanel] = least_bits(PanelScales::of(scales, inputs, index * kPanel).scales[i / 2]);
    }
    Twelves* line = panels + index * inputs / 4 * kPanel;
    const auto codes = [&](int vector) {
      const Shorts halves = (Shorts)pairs[vector];
      const Shorts sizes = (halves & 0x7fff) - least[vector % 2];
      return (Bits)((sizes | (halves & INT16_MIN)) & (sizes >= 0));
    };
    for (int64_t k = 0; k < inputs / 4; ++k, pairs += 4, line += kPanel) {
      store_codes(line, codes(0), codes(1), codes(2), codes(3));
    }
  });
}
