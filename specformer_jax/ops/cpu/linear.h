// The product with a packed matrix, whichever kind of word it holds.
#pragma once
#include "matmul.h"

struct Matrix {
  const void* panels;
  bool paired;
  int64_t inputs, outputs;
};

// `may_round` allows bfloat16 products.
inline void multiply(Pool& pool, Rows<> x, int64_t rows, Matrix matrix, Rows<> y, bool may_round) {
  const auto over = [&](auto inputs, auto* panels, int64_t depth) {
    matmul(pool, inputs, rows, panels, depth, y, matrix.outputs);
  };
  if (!matrix.paired) return over(x, static_cast<const float*>(matrix.panels), matrix.inputs);
  const Pair* pairs = static_cast<const Pair*>(matrix.panels);
#if defined(__AVX512BF16__)
  if (may_round) {
    thread_local Scratch scratch;
    const Rows<Pair> rounded = scratch.rows<Pair>(rows, matrix.inputs / 2);
    pool.for_each_row(rows, matrix.inputs, [&](int64_t row) { narrow(x[row], rounded[row], matrix.inputs); });
    return over(rounded, pairs, matrix.inputs / 2);
  }
#endif
  over(x, pairs, matrix.inputs / 2);
}

// Rows of zeros cost nothing. A layer leaves them for the tokens that it skips.
inline void multiply_nonzero(Pool& pool, Rows<> x, int64_t rows, Matrix matrix, Rows<> y, bool may_round) {
  std::vector<int64_t> kept;
  for (int64_t row = 0; row < rows; ++row) {
    if (std::any_of(x[row], x[row] + matrix.inputs, [](float v) { return v != 0; })) kept.push_back(row);
  }
  int64_t count = kept.size();
  if (count == rows) return multiply(pool, x, rows, matrix, y, may_round);

  thread_local Scratch scratch;
  const Rows<> gathered = scratch.rows(count, matrix.inputs);
  for (int64_t i = 0; i < count; ++i) std::copy_n(x[kept[i]], matrix.inputs, gathered[i]);
  multiply(pool, gathered, count, matrix, y, may_round);
  for (int64_t row = rows - 1; row >= count; --row) {
    if (count && kept[count - 1] == row) {
      std::copy_n(y[--count], matrix.outputs, y[row]);
    } else {
      std::fill_n(y[row], matrix.outputs, 0);
    }
  }
}
