// The product with a packed matrix, whichever kind of word it holds.
#pragma once
#include "int8.h"
#include "low_rank.h"
#include "quantized.h"

struct Matrix {
  const void* panels;
  int per_word;         // 1 for floats, 2 for bfloat16, 4 for bytes, 0 for a `QuantizedPanels`.
  const float* scales;  // Only with bytes: each column's unit.
  int64_t inputs, outputs;
  LowRank update;
};

// `in_bfloat16` allows bfloat16 products.
void multiply(Pool& pool, Rows<> x, int64_t rows, Matrix matrix, Rows<> y, bool in_bfloat16);
