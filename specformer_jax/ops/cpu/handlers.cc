// The entry points: XLA custom calls, and a few C functions for ctypes.
#include "layer.h"
#include "rough.h"
#include "sample.h"
#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
using F32 = ffi::Buffer<ffi::F32>;
using I32 = ffi::Buffer<ffi::S32>;

Pool* pool;  // Never freed: its threads live as long as the process.

// Calls `body(cache)`, if every row's span lies inside it. A cache of pairs comes as uint32.
template <typename Body>
ffi::Error with_cache(Any keys, Any values, I32 start, int64_t time,
                      const Body& body) {
  const auto shape = keys.dimensions();
  const int64_t length = shape[2] * kPanel;
  for (size_t row = 0; row < start.element_count(); ++row) {
    const int64_t position = start.typed_data()[row];
    if (position < 0 || position + time > length) {
      return ffi::Error::InvalidArgument("a position lies outside the cache");
    }
  }
  const auto run = [&](auto word) {
    using Word = decltype(word);
    body(Cache<Word>{static_cast<Word*>(keys.untyped_data()), static_cast<Word*>(values.untyped_data()),
                     shape[1], length, shape[3] * Cache<Word>::kPer});
  };
  keys.element_type() == ffi::U32 ? run(Pair{}) : run(float{});
  return ffi::Error::Success();
}

// `counts` says how many tokens of each row are wanted. Null: all.
Runs runs_of(I32 slots, I32 start, I32 first, const int32_t* counts = nullptr) {
  const int64_t time = first.dimensions()[1];
  Runs runs;
  for (int64_t row = 0, packed = 0; row < first.dimensions()[0]; ++row) {
    const int64_t count = counts ? std::clamp<int64_t>(counts[row], 0, time) : time;
    if (!count) continue;
    runs.push_back({slots.typed_data()[row], start.typed_data()[row], count, row * time, packed,
                    first.typed_data() + row * time});
    packed += count;
  }
  return runs;
}

Rows<> rows_of(F32 x) { return {x.typed_data(), x.dimensions().back()}; }

// Panels of pairs come as uint32.
Matrix matrix_of(Any panels, int64_t outputs) {
  const bool paired = panels.element_type() == ffi::U32;
  return {panels.untyped_data(), paired, panels.dimensions()[1] * (paired ? 2 : 1), outputs};
}

// A table of bfloat16 comes as uint16. A token outside it gets the nearest row.
ffi::Error embed_rows(Any table, I32 tokens, ffi::Result<F32> y) {
  const int64_t rows = table.dimensions()[0], width = table.dimensions()[1];
  pool->for_each_row(tokens.element_count(), width, [&](int64_t row) {
    const int64_t offset = std::clamp<int64_t>(tokens.typed_data()[row], 0, rows - 1) * width;
    float* out = y->typed_data() + row * width;
    if (table.element_type() == ffi::U16) {
      widen(static_cast<const uint16_t*>(table.untyped_data()) + offset, out, width);
    } else {
      std::copy_n(static_cast<const float*>(table.untyped_data()) + offset, width, out);
    }
  });
  return ffi::Error::Success();
}

ffi::Error linear(F32 x, Any panels, ffi::Result<F32> y, bool may_round) {
  const Matrix matrix = matrix_of(panels, y->dimensions().back());
  if (x.dimensions().back() != matrix.inputs) return ffi::Error::InvalidArgument("the depths differ");
  multiply_nonzero(*pool, rows_of(x), x.element_count() / matrix.inputs, matrix, rows_of(*y), may_round);
  return ffi::Error::Success();
}

ffi::Error rough_linear(F32 x, Any panels, F32 scales, ffi::Result<F32> y) {
#if defined(HAS_BYTE_PRODUCTS)
  const int64_t size = x.dimensions().back(), rows = x.element_count() / size;
  const int64_t depth = panels.dimensions()[1];
  if (size != 4 * depth) return ffi::Error::InvalidArgument("the depths differ");
  const Rows<> in = rows_of(x), out = rows_of(*y);
  thread_local Scratch scratch;
  const Rows<Quad> quads = scratch.rows<Quad>(rows, depth);
  std::vector<Rounding> roundings(rows);
  pool->for_each_row(rows, size, [&](int64_t row) { roundings[row] = to_bytes(in[row], quads[row], size); });
  matmul(*pool, quads, rows, static_cast<const Quad*>(panels.untyped_data()), depth, out, out.stride);
  pool->for_each_row(rows, out.stride, [&](int64_t row) {
    to_floats(out[row], roundings[row], scales.typed_data(), out.stride);
  });
  return ffi::Error::Success();
#else
  return ffi::Error::Internal("this processor has no 8-bit products");
#endif
}

// The bfloat16 matrix is [in][out], or [out][in] if `transposed`.
ffi::Error pack_matrix(Any matrix, ffi::Result<Any> panels, bool transposed) {
  const int64_t columns = panels->dimensions()[0] * kPanel, depth = panels->dimensions()[1];
  void *from = matrix.untyped_data(), *to = panels->untyped_data();
  if (transposed) {
    pack(*pool, static_cast<uint32_t*>(from), static_cast<uint32_t*>(to), columns, depth);
  } else {
    pack_pairs(*pool, static_cast<uint16_t*>(from), static_cast<Pair*>(to), columns, depth);
  }
  return ffi::Error::Success();
}

// `scale` may have leading axes, which match the last ones of `x`: a scale for each group.
ffi::Error norm_rows(F32 x, F32 scale, ffi::Result<F32> y, float epsilon) {
  const int64_t dim = x.dimensions().back();
  pool->for_each_row(x.element_count() / dim, dim, [&](int64_t row) {
    rms_norm(x.typed_data() + row * dim, scale.typed_data() + row * dim % scale.element_count(),
             y->typed_data() + row * dim, dim, epsilon);
  });
  return ffi::Error::Success();
}

ffi::Error rotate_rows(F32 x, F32 cos, F32 sin, ffi::Result<F32> y) {
  const int64_t dim = x.dimensions().back(), rows = x.element_count() / dim;
  const int64_t heads = x.element_count() / 2 / cos.element_count();
  pool->for_each_row(rows, dim, [&](int64_t row) {
    const int64_t angles = row / heads * dim / 2;
    rotate(x.typed_data() + row * dim, cos.typed_data() + angles, sin.typed_data() + angles,
           y->typed_data() + row * dim, dim / 2);
  });
  return ffi::Error::Success();
}

ffi::Error swiglu_rows(F32 gate_up, ffi::Result<F32> y) {
  const int64_t hidden = y->dimensions().back();
  pool->for_each_row(y->element_count() / hidden, kSwigluCost * hidden, [&](int64_t row) {
    swiglu(gate_up.typed_data() + row * 2 * hidden, y->typed_data() + row * hidden, hidden);
  });
  return ffi::Error::Success();
}

// The results alias the first two arguments.
ffi::Error write_cache(Any, Any, F32 keys, F32 values, I32 slots, I32 start,
                       ffi::Result<Any> stored_keys, ffi::Result<Any> stored_values) {
  const int64_t batch = keys.dimensions()[0], time = keys.dimensions()[1];
  return with_cache(*stored_keys, *stored_values, start, time, [&](const auto& cache) {
    pool->for_each(batch * cache.heads, [&](int64_t item) {
      const int64_t row = item / cache.heads, head = item % cache.heads;
      for (int64_t t = 0; t < time; ++t) {
        const int64_t offset = ((row * time + t) * cache.heads + head) * cache.dim;
        cache.write(slots.typed_data()[row], head, start.typed_data()[row] + t,
                    keys.typed_data() + offset, values.typed_data() + offset);
      }
    });
  });
}

ffi::Error attend_cache(F32 queries, Any keys, Any values, I32 slots, I32 start, I32 first,
                        ffi::Result<F32> results) {
  const auto shape = queries.dimensions();
  const int64_t heads = shape[2], size = heads * shape[3];
  return with_cache(keys, values, start, shape[1], [&](const auto& cache) {
    attend(*pool, cache, runs_of(slots, start, first), heads, {queries.typed_data(), size},
           {results->typed_data(), size});
  });
}

// `weights` are in the order of Layer's fields, and empty where the model has none.
ffi::Error run_layer(Any, Any, F32 x, F32 cos, F32 sin, I32 slots, I32 start, I32 first, I32 counts,
                     ffi::RemainingArgs weights, ffi::Result<Any> keys, ffi::Result<Any> values,
                     ffi::Result<F32> y, int64_t qkv_width, float epsilon, bool may_round) {
  const int64_t width = x.dimensions().back();
  const auto matrix = [&](int i, int64_t outputs) { return matrix_of(*weights.get<Any>(i), outputs); };
  const auto vector = [&](int i) {
    const F32 buffer = *weights.get<F32>(i);
    return buffer.element_count() ? buffer.typed_data() : nullptr;
  };
  const Matrix down = matrix(3, width);
  const Layer layer{matrix(0, qkv_width), matrix(1, width), matrix(2, 2 * down.inputs), down,
                    vector(4), vector(5), vector(6), vector(7),
                    vector(8), vector(9), vector(10), vector(11), epsilon, may_round};
  std::fill_n(y->typed_data(), y->element_count(), 0);
  return with_cache(*keys, *values, start, x.dimensions()[1], [&](const auto& cache) {
    decoder_layer(*pool, layer, cache, runs_of(slots, start, first, counts.typed_data()),
                  {rows_of(cos), rows_of(sin)}, rows_of(x), rows_of(*y));
  });
}

// `tokens` names the columns, for all rows alike or for each.
ffi::Error sample_rows(F32 logits, I32 tokens, F32 settings, ffi::Buffer<ffi::U32> keys,
                       ffi::Result<I32> picked) {
  const int64_t size = logits.dimensions().back();
  pool->for_each_row(picked->element_count(), size, [&](int64_t row) {
    const int32_t* names = tokens.typed_data() + row * size % tokens.element_count();
    const Settings own = load<Settings>(settings.typed_data() + 4 * row);
    const float* values = logits.typed_data() + row * size;
    picked->typed_data()[row] = names[sample(values, names, size, own, keys.typed_data() + 2 * row)];
  });
  return ffi::Error::Success();
}

}  // namespace

extern "C" void start_threads(int threads) {
  if (!pool) pool = new Pool(threads);
}

extern "C" int panel_width() { return kPanel; }

extern "C" int byte_weight_offset() { return kWeightOffset; }

extern "C" void pack_panels(const uint32_t* words, uint32_t* panels, int columns, int depth) {
  pack(*pool, words, panels, columns, depth);
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(specformer_embed, embed_rows,
                              ffi::Ffi::Bind().Arg<Any>().Arg<I32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specformer_linear, linear,
                              ffi::Ffi::Bind().Arg<F32>().Arg<Any>().Ret<F32>()
                                  .Attr<bool>("may_round"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(specformer_rough_linear, rough_linear,
                              ffi::Ffi::Bind().Arg<F32>().Arg<Any>().Arg<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specformer_pack, pack_matrix,
                              ffi::Ffi::Bind().Arg<Any>().Ret<Any>().Attr<bool>("transposed"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(specformer_rms_norm, norm_rows,
                              ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Ret<F32>()
                                  .Attr<float>("epsilon"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(specformer_rotate, rotate_rows,
                              ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specformer_swiglu, swiglu_rows, ffi::Ffi::Bind().Arg<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specformer_write, write_cache,
                              ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Arg<F32>().Arg<F32>()
                                  .Arg<I32>().Arg<I32>().Ret<Any>().Ret<Any>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specformer_attend, attend_cache,
                              ffi::Ffi::Bind().Arg<F32>().Arg<Any>().Arg<Any>()
                                  .Arg<I32>().Arg<I32>().Arg<I32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specformer_layer, run_layer,
                              ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Arg<F32>().Arg<F32>().Arg<F32>()
                                  .Arg<I32>().Arg<I32>().Arg<I32>().Arg<I32>().RemainingArgs()
                                  .Ret<Any>().Ret<Any>().Ret<F32>().Attr<int64_t>("qkv_width")
                                  .Attr<float>("epsilon").Attr<bool>("may_round"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(specformer_sample, sample_rows,
                              ffi::Ffi::Bind().Arg<F32>().Arg<I32>().Arg<F32>()
                                  .Arg<ffi::Buffer<ffi::U32>>().Ret<I32>());
