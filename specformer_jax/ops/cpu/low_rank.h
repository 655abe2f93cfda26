// A LoRA's update, y += (x A) B, in floats beside a product with any kind of matrix.
//
// Each sum has one order, whatever the number of rows. The factors are too short for a stream of
// prefetches to get ahead, so each item requests all of its weights as it begins.
#pragma once
#include "pool.h"
#include "prefetch.h"

constexpr int kRanksAtOnce = 4;

struct LowRank {
  const float* a = nullptr;  // [rank][inputs], where kRanksAtOnce divides the rank. Null: no update.
  // In panels. Fused projections have ranks of their own, so a panel keeps only the `depth` rows
  // of B from its start, outside which it is zero.
  const float* b;
  const int32_t* starts;
  int64_t rank, depth, inputs, outputs;
};

// The products of two rows with kRanksAtOnce rows of A. Panels of so few columns would be half empty.
inline void shrink(const float* const (&x)[2], const float* a, int64_t inputs, float* const (&y)[2]) {
  Floats sums[2][kRanksAtOnce] = {};
  along(inputs, [&](int64_t d, int n) {
#pragma GCC unroll 4
    for (int r = 0; r < kRanksAtOnce; ++r) {
      const Floats weights = load(a + r * inputs + d, n);
      sums[0][r] += load(x[0] + d, n) * weights;
      sums[1][r] += load(x[1] + d, n) * weights;
    }
  });
#pragma GCC unroll 4
  for (int r = 0; r < kRanksAtOnce; ++r) y[0][r] = sum_lanes(sums[0][r]), y[1][r] = sum_lanes(sums[1][r]);
}

// Adds the product of one row with a panel of B.
inline void expand(const float* x, const float* panel, int64_t depth, float* y, int columns) {
  Floats left{}, right{};
  for (int64_t k = 0; k < depth; ++k, panel += kPanel) {
    left += x[k] * load(panel);
    right += x[k] * load(panel + kLanes);
  }
  along(columns, [&](int64_t c, int n) { store(y + c, load(y + c, n) + (c ? right : left), n); });
}

inline void add_low_rank(Pool& pool, Rows<> x, int64_t rows, const LowRank& update, Rows<> y) {
  if (!update.a) return;
  thread_local Scratch scratch;
  const Rows<> shrunk = scratch.rows(rows + 1, update.rank);  // The last is for an odd row's partner.
  pool.for_each(update.rank / kRanksAtOnce, [&](int64_t item) {
    const int64_t first = item * kRanksAtOnce;
    const float* a = update.a + first * update.inputs;
    fetch<kIntoL2>(uintptr_t(a), 4 * kRanksAtOnce * update.inputs);
    for (int64_t row = 0; row < rows; row += 2) {
      shrink({x[row], x[std::min(row + 1, rows - 1)]}, a, update.inputs,
             {shrunk[row] + first, shrunk[row + 1] + first});
    }
  });
  constexpr int kPanelsAtOnce = 4;
  const int64_t panels = ceil_div(update.outputs, kPanel), size = update.depth * kPanel;
  pool.for_each(ceil_div(panels, kPanelsAtOnce), [&](int64_t item) {
    const int64_t begin = item * kPanelsAtOnce, end = std::min(begin + kPanelsAtOnce, panels);
    fetch<kIntoL2>(uintptr_t(update.b + begin * size), 4 * (end - begin) * size);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t panel = begin; panel < end; ++panel) {
        expand(shrunk[row] + update.starts[panel], update.b + panel * size, update.depth,
               y[row] + panel * kPanel, std::min<int64_t>(kPanel, update.outputs - panel * kPanel));
      }
    }
  });
}
