// A LoRA's update, y += (x A) B, in floats beside a product with any kind of matrix.
//
// Each sum has one order, whatever the number of rows.
#pragma once
#include "matmul.h"

constexpr int kRanksAtOnce = 4;
constexpr int kShrinkRows = kRegisters == 32 ? 6 : 3, kExpandRows = 6;  // Their sums stay in registers.

struct LowRank {
  const float* a = nullptr;  // [rank][inputs], where kRanksAtOnce divides the rank. Null: no update.
  // In panels. Fused projections have ranks of their own, so a panel keeps only the `depth` rows
  // of B from its start, outside which it is zero.
  const float* b;
  const int32_t* starts;
  int64_t rank, depth, inputs, outputs;
};

// Requests one thread's part of a factor ahead of its use, and nothing past it. The parts are so
// short that `just_ahead` would read a quarter more than is needed.
class Stream {
 public:
  Stream(const float* begin, const float* end) : next_(uintptr_t(begin)), end_(uintptr_t(end)) {
    request(kFarBytes);
  }
  void request(int64_t bytes) {
    for (const uintptr_t stop = std::min<uintptr_t>(next_ + bytes, end_); next_ < stop; next_ += 64) {
      fetch<kIntoL2>(next_, 64);
    }
  }

 private:
  uintptr_t next_, end_;
};

inline float sum_by_quarters(Floats v) {
  using Quarter = float __attribute__((vector_size(16)));
  Quarter parts[kLanes / 4], total{};
  std::memcpy(parts, &v, sizeof v);
#pragma GCC unroll 4
  for (Quarter part : parts) total += part;
  return (total[0] + total[2]) + (total[1] + total[3]);
}

// The products of some rows with kRanksAtOnce rows of A. Panels of so few columns would be half empty.
template <int kRows = kShrinkRows>
void shrink(int rows, Rows<> x, const float* a, int64_t inputs, Rows<> y, Stream& stream) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return shrink<kRows - 1>(rows, x, a, inputs, y, stream);
  }
  Floats sums[kRows][kRanksAtOnce] = {};
  int64_t whole = 0;
  for (; whole + kLanes <= inputs; whole += kLanes) {
    stream.request(kRanksAtOnce * sizeof(Floats));
#pragma GCC unroll 4
    for (int r = 0; r < kRanksAtOnce; ++r) {
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) sums[row][r] += load(x[row] + whole) * load(a + r * inputs + whole);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kRanksAtOnce; ++i) {
    y[i / kRanksAtOnce][i % kRanksAtOnce] = sum_by_quarters(sums[i / kRanksAtOnce][i % kRanksAtOnce]);
  }
  for (int64_t d = whole; d < inputs; ++d) {
    for (int row = 0; row < kRows; ++row) {
      for (int r = 0; r < kRanksAtOnce; ++r) y[row][r] = std::fma(x[row][d], a[r * inputs + d], y[row][r]);
    }
  }
}

// Adds the products of some rows with a panel of B.
template <int kRows = kExpandRows>
void expand(int rows, Rows<> x, const float* panel, int64_t depth, Rows<> y, int columns) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return expand<kRows - 1>(rows, x, panel, depth, y, columns);
  }
  Sums<kRows> sums = {};
  for (int64_t k = 0; k < depth; ++k) add_line(sums, x, k, panel + k * kPanel);
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
    if (columns == kPanel) {
      store(y[row], load(y[row]) + sums[row][0]);
      store(y[row] + kLanes, load(y[row] + kLanes) + sums[row][1]);
    } else {
      const Floats line[] = {sums[row][0], sums[row][1]};
      for (int c = 0; c < columns; ++c) y[row][c] += line[c / kLanes][c % kLanes];
    }
  }
}

inline void add_low_rank(Pool& pool, Rows<> x, int64_t rows, const LowRank& update, Rows<> y) {
  if (!update.a) return;
  thread_local Scratch scratch;
  const Rows<> shrunk = scratch.rows(rows, update.rank);
  pool.for_each_share(update.rank / kRanksAtOnce, [&](int64_t begin, int64_t end) {
    const int64_t size = kRanksAtOnce * update.inputs;
    Stream stream(update.a + begin * size, update.a + end * size);
    for (int64_t block = begin; block < end; ++block) {
      for (int64_t row = 0; row < rows; row += kShrinkRows) {
        shrink(rows - row, x.from(row), update.a + block * size, update.inputs,
               shrunk.from(row, block * kRanksAtOnce), stream);
      }
    }
  });
  pool.for_each_share(ceil_div(update.outputs, kPanel), [&](int64_t begin, int64_t end) {
    const int64_t size = update.depth * kPanel;
    Stream stream(update.b + begin * size, update.b + end * size);
    for (int64_t panel = begin; panel < end; ++panel) {
      stream.request(size * sizeof(float));
      for (int64_t row = 0; row < rows; row += kExpandRows) {
        expand(rows - row, shrunk.from(row, update.starts[panel]), update.b + panel * size, update.depth,
               y.from(row, panel * kPanel), std::min<int64_t>(kPanel, update.outputs - panel * kPanel));
      }
    }
  });
}
