// All that multiplies matrices. It is half of the build, and is compiled beside handlers.cc.
#include "layer.h"

void multiply(Pool& pool, Rows<> x, int64_t rows, Matrix matrix, Rows<> y, bool may_round) {
  const int64_t depth = matrix.inputs / matrix.per_word;
  const auto over = [&](auto inputs, auto* panels) {
    matmul(pool, inputs, rows, panels, depth, y, matrix.outputs);
  };
  thread_local Scratch scratch;
#if defined(HAS_BYTE_PRODUCTS)
  if (matrix.per_word == 4) {
    const Rows<Quad> quads = scratch.rows<Quad>(rows, depth);
    std::vector<Rounding> roundings(rows);
    pool.for_each_row(rows, matrix.inputs, [&](int64_t row) {
      roundings[row] = to_bytes(x[row], quads[row], matrix.inputs);
    });
    over(quads, static_cast<const Quad*>(matrix.panels));
    return pool.for_each_row(rows, matrix.outputs, [&](int64_t row) {
      to_floats(y[row], roundings[row], matrix.scales, matrix.outputs);
    });
  }
#endif
  if (matrix.per_word == 1) return over(x, static_cast<const float*>(matrix.panels));
  const Pair* pairs = static_cast<const Pair*>(matrix.panels);
#if defined(HAS_BFLOAT16_PRODUCTS)
  if (may_round) {
    const Rows<Pair> rounded = scratch.rows<Pair>(rows, depth);
    pool.for_each_row(rows, matrix.inputs, [&](int64_t row) { narrow(x[row], rounded[row], matrix.inputs); });
    return over(rounded, pairs);
  }
#endif
  over(x, pairs);
}

#if defined(HAS_BYTE_PRODUCTS)
template void matmul(Pool&, Rows<Quad>, int64_t, const Quad*, int64_t, Rows<>, int64_t);
#endif
template void attend(Pool&, const Cache<float>&, const Runs&, int64_t, Rows<>, Rows<>);
template void attend(Pool&, const Cache<Pair>&, const Runs&, int64_t, Rows<>, Rows<>);
template void decoder_layer(Pool&, const Layer&, const Cache<float>&, const Runs&, Angles, Rows<>);
template void decoder_layer(Pool&, const Layer&, const Cache<Pair>&, const Runs&, Angles, Rows<>);
