// Matrix products over panels.
//
// A panel is kPanel columns of a matrix, stored as [depth][kPanel] words. A word is a float, or
// the bfloat16 weights of two neighbouring inputs, which a shift and a mask widen to floats.
// Every output is one sum over the depth, in order, whatever the number of rows.
#pragma once
#include <algorithm>

#include "float16.h"
#include "pool.h"
#include "prefetch.h"
#include "rows.h"

struct Pair {
  uint16_t first, second;
};

// As large, but a line of these is two lines of float16, one for each of the two inputs.
struct Float16s {
  uint16_t halves[2];
};

constexpr int kTileRows = kRegisters == 32 ? 12 : 6;  // Two sums a row must stay in registers.

template <typename Input, typename Weight>
constexpr int kTileRowsOf = kTileRows;

template <int kRows>
using Sums = Floats[kRows][2];

// Each of these adds the products of line `k` of a panel to every row's sums, for one mix of types.

template <int kRows>
[[gnu::always_inline]]
inline void add_line(Sums<kRows>& sums, Rows<> x, int64_t k, Floats left, Floats right) {
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) {
    sums[row][0] += x[row][k] * left;
    sums[row][1] += x[row][k] * right;
  }
}

template <int kRows>
[[gnu::always_inline]]
inline void add_line(Sums<kRows>& sums, Rows<> x, int64_t k, const float* line) {
  add_line(sums, x, k, load(line), load(line + kLanes));
}

template <int kRows>
[[gnu::always_inline]]
inline void add_line(Sums<kRows>& sums, Rows<> x, int64_t k, const Pair* line) {
  const auto pairs = [&](int half) { return load<Bits>(line + half * kLanes); };
  add_line(sums, x, 2 * k, (Floats)(pairs(0) << 16), (Floats)(pairs(1) << 16));
  static const uint32_t kHighHalf = 0xffff0000u;
  const uint32_t* mask = &kHighHalf;
  // Short of registers, the compiler must load these again and not spill a sum to keep them.
  if constexpr (2 * kRows + 6 >= kRegisters) asm("" : "+r"(line), "+r"(mask));
  add_line(sums, x, 2 * k + 1, (Floats)(pairs(0) & *mask), (Floats)(pairs(1) & *mask));
}

template <int kRows>
[[gnu::always_inline]]
inline void add_line(Sums<kRows>& sums, Rows<> x, int64_t k, const Float16s* line) {
  const auto part = [&](int index) { return load_float16s(line + index * kLanes / 2); };
  add_line(sums, x, 2 * k, part(0), part(1));
  add_line(sums, x, 2 * k + 1, part(2), part(3));
}

#if defined(__AVX512BF16__)
#include <immintrin.h>

// Rounds a row of floats to bfloat16.
inline void narrow(const float* x, Pair* pairs, int64_t size) {
  along(size, [&](int64_t d, int n) {
    const __m256bh rounded = _mm512_cvtneps_pbh(load(x + d, n));
    std::memcpy(pairs + d / 2, &rounded, 2 * n);
  });
}
#endif

// Twice as fast as floats, but only on AMD. On an Emerald Rapids Xeon they run at 0.56x floats' rate.
#if defined(__AVX512BF16__) && defined(__SSE4A__)
#define HAS_BFLOAT16_PRODUCTS

template <int kRows>
[[gnu::always_inline]]
inline void add_line(Sums<kRows>& sums, Rows<Pair> x, int64_t k, const Pair* line) {
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) {
    const auto pair = (__m512bh)_mm512_set1_epi32(load<int32_t>(x[row] + k));
    sums[row][0] = _mm512_dpbf16_ps(sums[row][0], pair, load<__m512bh>(line));
    sums[row][1] = _mm512_dpbf16_ps(sums[row][1], pair, load<__m512bh>(line + kLanes));
  }
}
#endif

// y[rows][columns] = x[rows] * panel, for at most kRows rows and kPanel columns.
template <typename Input, typename Weight, int kRows = kTileRowsOf<Input, Weight>>
void tile(int rows, Rows<Input> x, const Weight* panel, int64_t depth, Rows<> y, int columns,
          Prefetch ahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return tile<Input, Weight, kRows - 1>(rows, x, panel, depth, y, columns, ahead);
  }
  prefetch_outputs(y, kRows);
  Sums<kRows> sums = {};
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k, panel += kPanel, ahead.from += ahead.step) {
    prefetch_line<kRows>(ahead, panel);
    add_line(sums, x, k, panel);
  }
  float partial[kRows][kPanel];
  const Rows<> out = columns == kPanel ? y : Rows<>{partial[0], kPanel};
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) {
    store(out[row], sums[row][0]);
    store(out[row] + kLanes, sums[row][1]);
  }
  if (columns == kPanel) return;
  for (int row = 0; row < kRows; ++row) std::copy_n(partial[row], columns, y[row]);
}

// The same for any number of rows. `later` is a panel that this thread will soon read.
template <typename Input, typename Weight>
void tiles(int64_t rows, Rows<Input> x, const Weight* panel, int64_t depth, Rows<> y, int columns,
           const Weight* later) {
  const int count = ceil_div(rows, kTileRowsOf<Input, Weight>);
  if (count == 1) return tile(rows, x, panel, depth, y, columns, just_ahead(panel, depth));
  for (int t = 0; t < count; ++t) {
    const int64_t begin = rows * t / count, end = rows * (t + 1) / count;
    tile(end - begin, x.from(begin), panel, depth, y.from(begin), columns, share_of(later, depth, t, count));
  }
}

// See products.cc.
extern template void tiles(int64_t, Rows<>, const float*, int64_t, Rows<>, int, const float*);

// Calls body(first row, rows, first column, columns) for each panel and each block of rows.
template <typename Body>
void for_each_panel(Pool& pool, int64_t rows, int tile_rows, int64_t columns, const Body& body) {
  const int64_t panels = ceil_div(columns, kPanel);
  const int64_t blocks = ceil_div(rows, 8 * std::max(kTileRows, tile_rows));  // Each stays in L2.
  pool.for_each(blocks * panels, [&](int64_t item) {
    const int64_t block = item / panels, column = item % panels * kPanel, first = rows * block / blocks;
    body(first, rows * (block + 1) / blocks - first, column, std::min<int64_t>(kPanel, columns - column));
  });
}

template <typename Input, typename Weight>
void matmul(Pool& pool, Rows<Input> x, int64_t rows, const Weight* matrix, int64_t depth, Rows<> y,
            int64_t outputs) {
  for_each_panel(pool, rows, kTileRowsOf<Input, Weight>, outputs,
                 [&](int64_t first, int64_t count, int64_t column, int columns) {
    const Weight* panel = matrix + column * depth;
    tiles(count, x.from(first), panel, depth, y.from(first, column), columns, panel + depth * kPanel);
  });
}

// From [columns][depth], as checkpoints store it, to panels padded with zeros.
inline void pack(Pool& pool, const uint32_t* words, uint32_t* panels, int64_t columns, int64_t depth) {
  pool.for_each(ceil_div(columns, kPanel), [&](int64_t index) {
    uint32_t* panel = panels + index * depth * kPanel;
    for (int64_t c = 0, column = index * kPanel; c < kPanel; ++c, ++column) {
      for (int64_t k = 0; k < depth; ++k) {
        panel[k * kPanel + c] = column < columns ? words[column * depth + k] : 0;
      }
    }
  });
}

// From bfloat16 [2 * depth][columns], where the columns fill whole panels.
inline void pack_pairs(Pool& pool, const uint16_t* halves, Pair* panels, int64_t columns, int64_t depth) {
  constexpr int kLines = 16;  // So that both the reads and the writes come in runs.
  pool.for_each(ceil_div(depth, kLines), [&](int64_t run) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Pair* panel = panels + column / kPanel * depth * kPanel + column % kPanel;
      for (int64_t k = run * kLines; k < std::min(depth, (run + 1) * kLines); ++k) {
        const uint16_t* first = halves + 2 * k * columns + column;
        const Bits pairs = load_halves(first) | load_halves(first + columns) << 16;
        std::memcpy(panel + k * kPanel, &pairs, sizeof pairs);
      }
    }
  });
}
