// All that multiplies matrices. It is half of the build, and is compiled beside handlers.cc.
#include "amx.h"
#include "experts.h"
#include "layer.h"

#if defined(HAS_BYTE_PRODUCTS)
void multiply_quads(Pool& pool, Rows<Quad> x, int64_t rows, const Quad* matrix, int64_t depth, Rows<> y,
                    int64_t columns) {
#if defined(HAS_AMX)
  if (suits_amx(depth)) return matmul(pool, for_amx<1>(x), rows, matrix, depth, y, columns);
#endif
  matmul(pool, x, rows, matrix, depth, y, columns);
}
#endif

static void multiply_panels(Pool& pool, Rows<> x, int64_t rows, Matrix matrix, Rows<> y, bool in_bfloat16) {
  if (!matrix.bits) {
    return multiply_quantized(pool, x, rows, *static_cast<const QuantizedPanels*>(matrix.panels), y, matrix.range);
  }
  if (kHasTwelveBits && matrix.bits == 12) {
    const auto* panels = static_cast<const Twelves*>(matrix.panels);
    return multiply_twelves(pool, x, rows, panels, matrix.scales.data, matrix.inputs, y, matrix.outputs);
  }
  const int64_t depth = matrix.inputs * matrix.bits / 32;
  const auto over = [&](auto inputs, auto* panels) {
    matmul(pool, inputs, rows, panels, depth, y, matrix.outputs);
  };
  thread_local Scratch scratch;
#if defined(HAS_BYTE_PRODUCTS)
  if (matrix.bits == 8) {
    const Rows<Quad> quads = scratch.rows<Quad>(rows, depth);
    std::vector<Rounding> roundings(rows);
    pool.for_each_row(rows, matrix.inputs, [&](int64_t row) {
      roundings[row] = to_bytes(x[row], quads[row], matrix.inputs);
    });
    multiply_quads(pool, quads, rows, static_cast<const Quad*>(matrix.panels), depth, y, matrix.outputs);
    return pool.for_each_row(rows, matrix.outputs, [&](int64_t row) {
      to_floats(y[row], roundings[row], matrix.scales.data, matrix.outputs);
    });
  }
#endif
  if (matrix.bits == 32) return over(x, static_cast<const float*>(matrix.panels));
  const Pair* pairs = static_cast<const Pair*>(matrix.panels);
#if defined(__AVX512BF16__)
  const auto rounded = [&] {
    const Rows<Pair> narrowed = scratch.rows<Pair>(rows, depth);
    pool.for_each_row(rows, matrix.inputs, [&](int64_t row) { narrow(x[row], narrowed[row], matrix.inputs); });
    return narrowed;
  };
#endif
#if defined(HAS_AMX)
  if (suits_amx(depth)) {
    if (in_bfloat16) return over(for_amx<1>(rounded()), pairs);
    const Rows<Pair> terms = scratch.rows<Pair>(3 * rows, depth);
    pool.for_each_row(rows, matrix.inputs, [&](int64_t row) { split(x[row], terms.from(3 * row), matrix.inputs); });
    return over(for_amx<3>(terms), pairs);
  }
#elif defined(HAS_BFLOAT16_PRODUCTS)
  if (in_bfloat16) return over(rounded(), pairs);
#endif
  over(x, pairs);
}

// Steps repeat themselves, so the matrix that followed this one the last time is likely to again.
static void expect_successor(Pool& pool, Matrix matrix) {
  struct Successor {
    std::atomic<const void*> panels;
    std::atomic<int64_t> bytes;
  };
  static Successor successors[1 << 12];
  static std::atomic<Successor*> last{successors};
  Successor& own = successors[uintptr_t(matrix.panels) * 0x9e3779b97f4a7c15u >> 52];
  Successor& before = *last.exchange(&own, std::memory_order_relaxed);
  before.panels.store(matrix.panels, std::memory_order_relaxed);
  before.bytes.store(matrix.bytes(), std::memory_order_relaxed);
  pool.expect(own.panels, own.bytes);
}

void multiply(Pool& pool, Rows<> x, int64_t rows, Matrix matrix, Rows<> y, bool in_bfloat16) {
  if (pool.size() > 1) expect_successor(pool, matrix);
  multiply_panels(pool, x, rows, matrix, y, in_bfloat16);
  add_low_rank(pool, x, rows, matrix.update, y);
}

template void tiles(int64_t, Rows<>, const float*, int64_t, Rows<>, int, const float*);
template void attend(Pool&, const Cache<float>&, const Runs&, int64_t, Rows<>, Rows<>);
template void attend(Pool&, const Cache<Pair>&, const Runs&, int64_t, Rows<>, Rows<>);
template void decoder_layer(Pool&, const Layer&, const Cache<float>&, const Runs&, Angles, Rows<>);
template void decoder_layer(Pool&, const Layer&, const Cache<Pair>&, const Runs&, Angles, Rows<>);
