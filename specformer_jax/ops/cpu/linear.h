// The product with a packed matrix, whichever kind of word it holds.
#pragma once
#include "int8.h"
#include "low_rank.h"
#include "quantized.h"
#include "twelve_bits.h"

struct Matrix {
  const void* panels;
  int bits;       // Of a weight: 32, 16, 12 or 8. It is 0 for a `QuantizedPanels`.
  Rows<> scales;  // A row for each panel. With 8 bits it holds the columns' units, and with 12 a `PanelScales`.
  int64_t inputs, outputs;
  LowRank update;
  PanelRange range;  // Only of a `QuantizedPanels`.

  int64_t bytes() const {
    if (bits) return ceil_div(outputs, kPanel) * kPanel * inputs * bits / 8;
    const auto& matrix = *static_cast<const QuantizedPanels*>(panels);
    const Part& last = matrix.parts()[matrix.part_count - 1];
    return last.start + last.panels() * last.panel_bytes();
  }

  // Without the update. `first` is the first column of a panel, and the last panel may come whole.
  Matrix columns(int64_t first, int64_t count) const {
    if (!bits) return {panels, 0, {}, inputs, count, {}, {first / kPanel, ceil_div(count, kPanel)}};
    return {static_cast<const char*>(panels) + first * inputs * bits / 8, bits, scales.from(first / kPanel), inputs, count};
  }
};

// `in_bfloat16` allows bfloat16 products.
void multiply(Pool& pool, Rows<> x, int64_t rows, Matrix matrix, Rows<> y, bool in_bfloat16);
