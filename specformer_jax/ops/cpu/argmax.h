// A product of which only each row's argmax is wanted, for half the bytes and half the arithmetic.
//
// An 8-bit copy of the matrix gives an upper bound on each output. Only the panels where a bound
// reaches the row's best output are then multiplied in full, so the argmax is that of `multiply`.
#pragma once
#include "linear.h"

#if defined(HAS_BYTE_PRODUCTS)

// A row as the sum of two rows of bytes. With one, its outliers would make the bounds useless.
struct TwoTerms {
  Rounding first, second;
  // The most that an output can be off, in units of its column's scale.
  float error;
};

inline TwoTerms to_two_terms(const float* x, Rows<Quad> terms, int64_t size, bool in_bfloat16) {
  thread_local Scratch scratch;
  float* rest = scratch.rows(1, size)[0];
  const Rounding first = to_bytes(x, terms[0], size);
  float magnitude = 0;
  for (int64_t d = 0; d < size; ++d) {
    rest[d] = x[d] - first.scale * terms[0][d / 4].bytes[d % 4];
    magnitude += std::abs(x[d]);
  }
  const Rounding second = to_bytes(rest, terms[1], size);
  // A weight is off by half a unit, and an input by half of `second.scale`. The full product has
  // errors too: in its sums, and in bfloat16 in both of its factors.
  const float relative = (size + 16) * 0x1p-23f + (in_bfloat16 ? 0x1.1p-7f : 0);
  return {first, second, magnitude * (.51f + kWeightOffset * relative) + size * kWeightOffset * second.scale / 2};
}

inline void bound_outputs(Pool& pool, Rows<> x, int64_t rows, Matrix bytes, Rows<> y, bool in_bfloat16) {
  constexpr int64_t kColumns = 8 * kPanel;  // At a time, so that their sums stay in the cache.
  thread_local Scratch scratch;
  const Rows<Quad> terms = scratch.rows<Quad>(2 * rows, bytes.inputs / 4);
  std::vector<TwoTerms> inputs(rows);
  pool.for_each_row(rows, bytes.inputs, [&](int64_t row) {
    inputs[row] = to_two_terms(x[row], terms.from(2 * row), bytes.inputs, in_bfloat16);
  });
  pool.for_each(ceil_div(bytes.outputs, kColumns), [&](int64_t item) {
    thread_local Scratch scratch;
    const int64_t column = item * kColumns, count = std::min(kColumns, bytes.outputs - column);
    const Matrix part = bytes.columns(column, count);
    const Rows<> sums = scratch.rows(2 * rows, count);
    multiply_quads(Pool::alone(), terms, 2 * rows, static_cast<const Quad*>(part.panels), part.inputs / 4, sums, count);
    for (int64_t row = 0; row < rows; ++row) {
      float *first = sums[2 * row], *second = sums[2 * row + 1];
      to_floats(first, inputs[row].first, part.scales.data, count);
      to_floats(second, inputs[row].second, part.scales.data, count);
      along(count, [&](int64_t c, int n) {
        const Floats error = inputs[row].error * load(part.scales.data + c, n);
        store(y[row] + column + c, load(first + c, n) + load(second + c, n) + error, n);
      });
    }
  });
}

inline void multiply_for_argmax(Pool& pool, Rows<> x, int64_t rows, Matrix matrix, Matrix bytes, Rows<> y,
                                bool in_bfloat16) {
  bound_outputs(pool, x, rows, bytes, y, in_bfloat16);
  pool.for_each(rows, [&](int64_t row) {
    float best = -INFINITY;
    const auto refine_unless_below_best = [&](int64_t column) {
      float* outputs = y[row] + column;
      const int64_t count = std::min<int64_t>(kPanel, matrix.outputs - column);
      Ints may_win{};  // As a NaN may.
      along(count, [&](int64_t c, int n) { may_win |= ~(load(outputs + c, n) < best); });
      if (!any(may_win)) return;
      multiply(Pool::alone(), x.from(row), 1, matrix.columns(column, count), y.from(row, column), in_bfloat16);
      best = std::max(best, *std::max_element(outputs, outputs + count));
    };
    const int64_t likeliest = first_largest(y[row], matrix.outputs) / kPanel * kPanel;
    refine_unless_below_best(likeliest);
    for (int64_t column = 0; column < matrix.outputs; column += kPanel) {
      if (column != likeliest) refine_unless_below_best(column);
    }
  });
}
#endif
