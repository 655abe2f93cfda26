// The entry points: XLA custom calls, and a few C functions for ctypes.
#include "attention.h"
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

// Shares rows out in runs long enough to be worth another thread.
template <typename Body>
void for_each_row(int64_t rows, int64_t size, const Body& body) {
  const int64_t run = ceil_div(8192, size);
  pool->for_each(ceil_div(rows, run), [&](int64_t i) {
    for (int64_t row = i * run; row < std::min(rows, (i + 1) * run); ++row) body(row);
  });
}

// A table of bfloat16 comes as uint16. A token outside it gets the nearest row.
ffi::Error embed_rows(Any table, I32 tokens, ffi::Result<F32> y) {
  const int64_t rows = table.dimensions()[0], width = table.dimensions()[1];
  for_each_row(tokens.element_count(), width, [&](int64_t row) {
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

// Panels of pairs come as uint32. `may_round` allows bfloat16 products.
ffi::Error linear(F32 x, Any panels, ffi::Result<F32> y, bool may_round) {
  const int64_t size = x.dimensions().back(), rows = x.element_count() / size;
  const int64_t depth = panels.dimensions()[1];
  const bool paired = panels.element_type() == ffi::U32;
  if (size != (paired ? 2 * depth : depth)) return ffi::Error::InvalidArgument("the depths differ");
  const Rows<> in{x.typed_data(), size}, out{y->typed_data(), y->dimensions().back()};
  const Pair* pairs = static_cast<const Pair*>(panels.untyped_data());
  if (!paired) {
    matmul(*pool, in, rows, static_cast<const float*>(panels.untyped_data()), depth, out);
#if defined(__AVX512BF16__)
  } else if (may_round) {
    thread_local std::vector<Pair> scratch;
    scratch.resize(std::max<size_t>(scratch.size(), rows * depth));
    const Rows<Pair> rounded{scratch.data(), depth};
    for_each_row(rows, size, [&](int64_t row) { narrow(in[row], rounded[row], size); });
    matmul(*pool, rounded, rows, pairs, depth, out);
#endif
  } else {
    matmul(*pool, in, rows, pairs, depth, out);
  }
  return ffi::Error::Success();
}

ffi::Error rough_linear(F32 x, Any panels, F32 scales, ffi::Result<F32> y) {
#if defined(__AVX512VNNI__)
  const int64_t size = x.dimensions().back(), rows = x.element_count() / size;
  const int64_t depth = panels.dimensions()[1];
  if (size != 4 * depth) return ffi::Error::InvalidArgument("the depths differ");
  const Rows<> in{x.typed_data(), size}, out{y->typed_data(), y->dimensions().back()};
  thread_local std::vector<Quad> scratch;
  scratch.resize(std::max<size_t>(scratch.size(), rows * depth));
  const Rows<Quad> quads{scratch.data(), depth};
  std::vector<Rounding> roundings(rows);
  for_each_row(rows, size, [&](int64_t row) { roundings[row] = to_bytes(in[row], quads[row], size); });
  matmul(*pool, quads, rows, static_cast<const Quad*>(panels.untyped_data()), depth, out);
  for_each_row(rows, out.stride, [&](int64_t row) {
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
  for_each_row(x.element_count() / dim, dim, [&](int64_t row) {
    rms_norm(x.typed_data() + row * dim, scale.typed_data() + row * dim % scale.element_count(),
             y->typed_data() + row * dim, dim, epsilon);
  });
  return ffi::Error::Success();
}

ffi::Error rotate_rows(F32 x, F32 cos, F32 sin, ffi::Result<F32> y) {
  const int64_t dim = x.dimensions().back(), rows = x.element_count() / dim;
  const int64_t heads = x.element_count() / 2 / cos.element_count();
  for_each_row(rows, dim, [&](int64_t row) {
    const int64_t angles = row / heads * dim / 2;
    rotate(x.typed_data() + row * dim, cos.typed_data() + angles, sin.typed_data() + angles,
           y->typed_data() + row * dim, dim / 2);
  });
  return ffi::Error::Success();
}

ffi::Error swiglu_rows(F32 gate_up, ffi::Result<F32> y) {
  const int64_t hidden = y->dimensions().back();
  for_each_row(y->element_count() / hidden, 4 * hidden, [&](int64_t row) {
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
  const int64_t batch = shape[0], time = shape[1], heads = shape[2];
  return with_cache(keys, values, start, time, [&](const auto& cache) {
    const int64_t group = heads / cache.heads, count = time * group;
    const int64_t tiles = ceil_div(count, kTileRows);
    pool->for_each(batch * cache.heads * tiles, [&](int64_t item) {
      const int64_t row = item / tiles / cache.heads, head = item / tiles % cache.heads;
      const int64_t begin = count * (item % tiles) / tiles, end = count * (item % tiles + 1) / tiles;
      Query tile_queries[kTileRows];
      for (int64_t q = begin; q < end; ++q) {
        const int64_t t = q / group, token = row * time + t;
        const int64_t offset = (token * heads + head * group + q % group) * cache.dim;
        const int32_t last = start.typed_data()[row] + t;
        tile_queries[q - begin] = {queries.typed_data() + offset, results->typed_data() + offset,
                                   std::clamp(first.typed_data()[token], 0, last), last};
      }
      attend(cache, slots.typed_data()[row], head, tile_queries, end - begin);
    });
  });
}

// `tokens` names the columns, for all rows alike or for each.
ffi::Error sample_rows(F32 logits, I32 tokens, F32 settings, ffi::Buffer<ffi::U32> keys,
                       ffi::Result<I32> picked) {
  const int64_t size = logits.dimensions().back();
  for_each_row(picked->element_count(), size, [&](int64_t row) {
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
XLA_FFI_DEFINE_HANDLER_SYMBOL(specformer_sample, sample_rows,
                              ffi::Ffi::Bind().Arg<F32>().Arg<I32>().Arg<F32>()
                                  .Arg<ffi::Buffer<ffi::U32>>().Ret<I32>());
