// The entry points: XLA custom calls, and a few C functions for ctypes.
#include <sys/mman.h>
#include <unistd.h>

#include "argmax.h"
#include "binding.h"
#include "four_bits.h"
#include "int8_training.h"
#include "layer.h"
#include "sample.h"

namespace {

using Any = ffi::AnyBuffer;
using F32 = ffi::Buffer<ffi::F32>;
using I32 = ffi::Buffer<ffi::S32>;

Pool* pool;  // Never freed: its threads live as long as the process.

Pages pages_of(I32 table, int64_t row) {
  const int64_t width = table.dimensions()[1];
  return {table.typed_data() + row * width, width};
}

// Calls `body(cache)`, if all pages that the rows reach lie inside it.
// A cache of bfloat16 comes as uint32, and one of float16 as int32.
template <typename Body>
ffi::Error with_cache(Any keys, Any values, I32 table, I32 start, int64_t time, const Body& body) {
  const auto shape = keys.dimensions();
  if (shape[2] * kPanel != kPageSize) return ffi::Error::InvalidArgument("the pages have another size");
  for (size_t row = 0; row < start.element_count(); ++row) {
    const Pages pages = pages_of(table, row);
    const int64_t position = start.typed_data()[row];
    const auto is_outside = [&](int32_t page) { return page < 0 || page >= shape[0]; };
    const int64_t reached = std::min(ceil_div(position + time, kPageSize), pages.count);
    if (position < 0 || std::any_of(pages.ids, pages.ids + reached, is_outside)) {
      return ffi::Error::InvalidArgument("a position lies outside the cache");
    }
  }
  const auto run = [&](auto word) {
    using Word = decltype(word);
    body(Cache<Word>{static_cast<Word*>(keys.untyped_data()), static_cast<Word*>(values.untyped_data()),
                     shape[1], shape[3] * Cache<Word>::kPer});
  };
  const auto type = keys.element_type();
  type == ffi::U32 ? run(Pair{}) : type == ffi::S32 ? run(Float16s{}) : run(float{});
  return ffi::Error::Success();
}

// `counts` says how many tokens each row has. Null: `time`.
Runs runs_of(I32 table, I32 start, I32 first, const int32_t* counts = nullptr) {
  const int64_t time = first.dimensions()[1];
  Runs runs;
  for (int64_t row = 0, token = 0; row < first.dimensions()[0]; ++row) {
    const int64_t count = counts ? std::clamp<int64_t>(counts[row], 0, time) : time;
    if (!count) continue;
    runs.push_back({pages_of(table, row), start.typed_data()[row], count, token,
                    first.typed_data() + row * time});
    token += count;
  }
  return runs;
}

Rows<> rows_of(F32 x) { return {x.typed_data(), x.dimensions().back()}; }

const float* or_null(F32 vector) { return vector.element_count() ? vector.typed_data() : nullptr; }

const QuantizedPanels* if_quantized(Any array) {
  return array.element_type() == ffi::U8 ? static_cast<const QuantizedPanels*>(array.untyped_data()) : nullptr;
}

// Panels of pairs come as uint32, those of twelve bits as uint16, and those of bytes as int32.
Matrix matrix_of(Any panels, F32 scales, int64_t outputs) {
  if (const QuantizedPanels* matrix = if_quantized(panels)) return {matrix, 0, {}, matrix->inputs(), outputs};
  const auto type = panels.element_type();
  const int bits = type == ffi::S32 ? 8 : type == ffi::U16 ? 12 : type == ffi::U32 ? 16 : 32;
  return {panels.untyped_data(), bits, rows_of(scales), panels.dimensions()[1] * (bits == 12 ? 4 : 32 / bits), outputs};
}

// A LoRA's A, B and starts are the operands from `first` on, if there are any and they are not empty.
Matrix with_update(Matrix matrix, Rest operands, size_t first) {
  if (operands.size() <= first || !operands.get<F32>(first).element_count()) return matrix;
  const F32 a = operands.get<F32>(first), b = operands.get<F32>(first + 1);
  matrix.update = {a.typed_data(), b.typed_data(), operands.get<I32>(first + 2).typed_data(),
                   a.dimensions()[0], b.dimensions()[1], matrix.inputs, matrix.outputs};
  return matrix;
}

int64_t rows_used(F32 x, I32 used) {
  return std::clamp<int64_t>(*used.typed_data(), 0, x.element_count() / x.dimensions().back());
}

// The weights of one output. Panels of bytes never serve as an embedding.
void read_column(Matrix matrix, int64_t column, float* y) {
  if (!matrix.bits) return widen_column(*static_cast<const QuantizedPanels*>(matrix.panels), column, y);
  if (matrix.bits == 12) {
    return widen_column(static_cast<const Twelves*>(matrix.panels), matrix.scales.data, matrix.inputs, column, y);
  }
  const int64_t depth = matrix.inputs * matrix.bits / 32;
  const auto* word = static_cast<const uint32_t*>(matrix.panels) + column / kPanel * depth * kPanel + column % kPanel;
  thread_local std::vector<uint32_t> words;
  words.resize(depth);
  for (int64_t k = 0; k < depth; ++k) words[k] = word[k * kPanel];
  if (matrix.bits == 16) return widen(reinterpret_cast<const uint16_t*>(words.data()), y, 2 * depth);
  std::memcpy(y, words.data(), depth * sizeof *y);
}

// A table of bfloat16 comes as uint16, or as the panels of a tied LM head. A token outside it gets the nearest row.
ffi::Error embed_rows(Any table, F32 scales, I32 tokens, ffi::Result<F32> y) {
  const QuantizedPanels* quantized = if_quantized(table);
  const bool is_packed = quantized || table.dimensions().size() == 3;
  const int64_t rows = quantized ? quantized->parts()->columns : table.dimensions()[0] * (is_packed ? kPanel : 1);
  const int64_t width = y->dimensions().back();
  pool->for_each_row(tokens.element_count(), width, [&](int64_t row) {
    const int64_t offset = std::clamp<int64_t>(tokens.typed_data()[row], 0, rows - 1) * width;
    float* out = y->typed_data() + row * width;
    if (is_packed) {
      read_column(matrix_of(table, scales, rows), offset / width, out);
    } else if (table.element_type() == ffi::U16) {
      widen(static_cast<const uint16_t*>(table.untyped_data()) + offset, out, width);
    } else {
      std::copy_n(static_cast<const float*>(table.untyped_data()) + offset, width, out);
    }
  });
  return ffi::Error::Success();
}

ffi::Error linear(F32 x, I32 used, Any panels, F32 scales, Rest update, ffi::Result<F32> y, bool in_bfloat16) {
  const Matrix matrix = with_update(matrix_of(panels, scales, y->dimensions().back()), update, 0);
  if (x.dimensions().back() != matrix.inputs) return ffi::Error::InvalidArgument("the depths differ");
  multiply(*pool, rows_of(x), rows_used(x, used), matrix, rows_of(*y), in_bfloat16);
  return ffi::Error::Success();
}

// `bytes` and `units` are the matrix in 8 bits. Unless `only_argmax` is set, this is `linear`.
ffi::Error linear_for_argmax(F32 x, I32 used, I32 only_argmax, Any panels, F32 scales, Any bytes, F32 units,
                             ffi::Result<F32> y, bool in_bfloat16) {
  const int64_t rows = rows_used(x, used), outputs = y->dimensions().back();
  const Matrix matrix = matrix_of(panels, scales, outputs);
#if defined(HAS_BYTE_PRODUCTS)
  if (*only_argmax.typed_data() && rows) {
    multiply_for_argmax(*pool, rows_of(x), rows, matrix, matrix_of(bytes, units, outputs), rows_of(*y), in_bfloat16);
    return ffi::Error::Success();
  }
#endif
  multiply(*pool, rows_of(x), rows, matrix, rows_of(*y), in_bfloat16);
  return ffi::Error::Success();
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

// Each side is summed over its axis of that number.
ffi::Error byte_product(F32 left, F32 right, ffi::Result<F32> y, int64_t left_axis, int64_t right_axis) {
#if defined(HAS_BYTE_PRODUCTS)
  const auto operand = [](F32 x, int64_t axis) {
    return Operand{x.typed_data(), x.dimensions()[1 - axis], x.dimensions()[axis], axis == 1};
  };
  multiply_in_bytes(*pool, operand(left, left_axis), operand(right, right_axis), rows_of(*y));
  return ffi::Error::Success();
#else
  return ffi::Error::InvalidArgument("this processor has no 8-bit products");
#endif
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
  const int64_t heads = x.dimensions()[x.dimensions().size() - 2], half = cos.dimensions().back();
  pool->for_each_row(rows, dim, [&](int64_t row) {
    const float* head = x.typed_data() + row * dim;
    float* turned = y->typed_data() + row * dim;
    rotate(head, rows_of(cos)[row / heads], rows_of(sin)[row / heads], turned, half);
    std::copy(head + 2 * half, head + dim, turned + 2 * half);
  });
  return ffi::Error::Success();
}

ffi::Error softmax_rows(F32 x, ffi::Result<F32> y) {
  const int64_t size = x.dimensions().back();
  pool->for_each_row(x.element_count() / size, size, [&](int64_t row) {
    softmax(rows_of(x)[row], rows_of(*y)[row], size);
  });
  return ffi::Error::Success();
}

ffi::Error swiglu_rows(F32 gate_up, ffi::Result<F32> y, bool gelu) {
  const int64_t hidden = y->dimensions().back();
  pool->for_each_row(y->element_count() / hidden, kSwigluCost * hidden, [&](int64_t row) {
    swiglu(gate_up.typed_data() + row * 2 * hidden, y->typed_data() + row * hidden, hidden, gelu);
  });
  return ffi::Error::Success();
}

// New anonymous memory reads as zeros, and costs nothing until it is written.
ffi::Error lazy_zeros(ffi::Result<Any> array) {
  const uintptr_t begin = uintptr_t(array->untyped_data()), end = begin + array->size_bytes();
  const uintptr_t unit = sysconf(_SC_PAGESIZE);
  const uintptr_t from = std::min((begin + unit - 1) / unit * unit, end), to = std::max(end / unit * unit, from);
  std::memset(reinterpret_cast<void*>(begin), 0, from - begin);
  std::memset(reinterpret_cast<void*>(to), 0, end - to);
  const int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
  if (to > from && mmap(reinterpret_cast<void*>(from), to - from, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "Out of memory for the KV cache");
  }
  return ffi::Error::Success();
}

// The results alias the first two arguments.
ffi::Error write_cache(Any, Any, F32 keys, F32 values, I32 table, I32 start, I32 counts,
                       ffi::Result<Any> stored_keys, ffi::Result<Any> stored_values) {
  const int64_t batch = keys.dimensions()[0], time = keys.dimensions()[1];
  return with_cache(*stored_keys, *stored_values, table, start, time, [&](const auto& cache) {
    pool->for_each(batch * cache.heads, [&](int64_t item) {
      const int64_t row = item / cache.heads, head = item % cache.heads;
      for (int64_t t = 0; t < std::min<int64_t>(counts.typed_data()[row], time); ++t) {
        const int64_t offset = ((row * time + t) * cache.heads + head) * cache.dim;
        cache.write(pages_of(table, row), head, start.typed_data()[row] + t,
                    keys.typed_data() + offset, values.typed_data() + offset);
      }
    });
  });
}

ffi::Error attend_cache(F32 queries, Any keys, Any values, I32 table, I32 start, I32 first,
                        ffi::Result<F32> results) {
  const auto shape = queries.dimensions();
  const int64_t heads = shape[2], size = heads * shape[3];
  return with_cache(keys, values, table, start, shape[1], [&](const auto& cache) {
    attend(*pool, cache, runs_of(table, start, first), heads, {queries.typed_data(), size},
           {results->typed_data(), size});
  });
}

Router router_of(F32 matrix, F32 scales, int64_t per_token, bool renormalises) {
  return {or_null(matrix), or_null(scales), matrix.dimensions()[0], per_token, renormalises};
}

// `matrices` are gate_up and down, each with its scales.
ffi::Error run_experts(F32 x, F32 routed_by, I32 used, F32 router_matrix, F32 router_scales, Rest matrices,
                       ffi::Result<F32> y, int64_t per_token, bool renormalises, bool gelu, bool in_bfloat16) {
  const Router router = router_of(router_matrix, router_scales, per_token, renormalises);
  const Matrix down = matrix_of(matrices.get<Any>(2), matrices.get<F32>(3), router.experts * x.dimensions()[1]);
  const Matrix gate_up = matrix_of(matrices.get<Any>(0), matrices.get<F32>(1), router.experts * 2 * down.inputs);
  mix_experts(*pool, router, gate_up, down, rows_of(routed_by), rows_of(x), rows_used(x, used), rows_of(*y),
              gelu, in_bfloat16);
  return ffi::Error::Success();
}

// `weights` are the four matrices, their scales, then the vectors in the order of Layer's fields.
// One that the layer lacks is empty. The matrices' updates may follow.
// The results alias the first three arguments.
ffi::Error run_layer(Any, Any, F32, F32 cos, F32 sin, I32 table, I32 start, I32 first, I32 counts,
                     F32 router, F32 router_scales, Rest weights, ffi::Result<Any> keys, ffi::Result<Any> values,
                     ffi::Result<F32> y, int64_t qkv_width, float epsilon, bool gelu, bool in_bfloat16,
                     float residual_scale, int64_t per_token, bool renormalises) {
  const int64_t width = y->dimensions().back();
  const auto matrix = [&](int i, int64_t outputs) {
    return with_update(matrix_of(weights.get<Any>(i), weights.get<F32>(4 + i), outputs), weights, 18 + 3 * i);
  };
  const auto vector = [&](int i) { return or_null(weights.get<F32>(8 + i)); };
  const Matrix down = matrix(3, width);
  const Layer layer{matrix(0, qkv_width), matrix(1, width), matrix(2, 2 * down.inputs), down,
                    vector(0), vector(1), vector(2), vector(3),
                    vector(4), vector(5), vector(6), vector(7), vector(8), vector(9),
                    epsilon, gelu, in_bfloat16, residual_scale,
                    router_of(router, router_scales, per_token, renormalises)};
  const Runs runs = runs_of(table, start, first, counts.typed_data());
  if (!runs.empty() && runs.back().token + runs.back().count > y->dimensions()[0]) {
    return ffi::Error::InvalidArgument("the rows have more tokens than the flat batch");
  }
  return with_cache(*keys, *values, table, start, first.dimensions()[1], [&](const auto& cache) {
    decoder_layer(*pool, layer, cache, runs, {rows_of(cos), rows_of(sin)}, rows_of(*y));
  });
}

// `tokens` names the columns, for all rows alike or for each. Rows past `used` get zeros.
ffi::Error sample_rows(F32 logits, I32 used, I32 tokens, F32 settings, ffi::Buffer<ffi::U32> keys,
                       ffi::Result<I32> picked, ffi::Result<F32> confidences, float softness) {
  const int64_t size = logits.dimensions().back();
  std::fill_n(picked->typed_data(), picked->element_count(), 0);
  std::fill_n(confidences->typed_data(), picked->element_count(), 0);
  pool->for_each_row(rows_used(logits, used), size, [&](int64_t row) {
    const int32_t* names = tokens.typed_data() + row * size % tokens.element_count();
    const Settings own = load<Settings>(settings.typed_data() + 4 * row);
    const float* values = logits.typed_data() + row * size;
    const uint32_t* key = keys.typed_data() + 2 * row;
    if (has_nan_or_overflow(values, size)) {
      picked->typed_data()[row] = kNotFinite;
      return;
    }
    const int64_t column = sample(values, names, size, own, key);
    picked->typed_data()[row] = names[column];
    if (softness > 0) {
      confidences->typed_data()[row] = confidence(values, names, size, own, key, column, softness);
    }
  });
  return ffi::Error::Success();
}

}  // namespace

extern "C" void start_threads(int threads) {
  if (!pool) pool = new Pool(threads);
}

extern "C" int panel_width() { return kPanel; }

extern "C" int ranks_at_once() { return kRanksAtOnce; }

extern "C" int byte_weight_offset() { return kWeightOffset; }

extern "C" void pack_panels(const uint32_t* words, uint32_t* panels, int columns, int depth) {
  pack(*pool, words, panels, columns, depth);
}

extern "C" int has_twelve_bits() { return kHasTwelveBits; }

extern "C" int panel_scales_size(int inputs) { return PanelScales::floats(inputs); }

extern "C" int find_panel_scales(const uint16_t* bfloat16s, float* scales, int columns, int inputs) {
  return find_scales(*pool, bfloat16s, scales, columns, inputs);
}

extern "C" void pack_twelve_bits(const uint16_t* bfloat16s, const float* scales, Twelves* panels, int columns,
                                 int inputs) {
  pack_twelves(*pool, bfloat16s, scales, panels, columns, inputs);
}

extern "C" int64_t quantized_bytes(const Part* part) { return part->panels() * part->panel_bytes(); }

extern "C" void pack_quantized(const Part* part, const char* codes, const char* scales, const char* offsets,
                               const char* group_scales, const char* group_offsets, char* panels) {
  pack_part(*pool, *part, {codes, scales, offsets, group_scales, group_offsets}, panels);
}

extern "C" void round_rows(const uint16_t* bfloat16s, uint8_t* codes, float* scales, float* offsets,
                           int8_t* group_scales, int8_t* group_offsets, int rows, int inputs) {
  pool->for_each_row(rows, inputs, [&](int64_t row) {
    const int64_t first = row * inputs, group = first / kGroup;
    round_to_four_bits(bfloat16s + first, inputs,
                       {codes + first, scales + row, offsets + row, group_scales + group, group_offsets + group});
  });
}

CUSTOM_CALL(specformer_embed, embed_rows)
CUSTOM_CALL(specformer_linear, linear, "in_bfloat16")
CUSTOM_CALL(specformer_linear_for_argmax, linear_for_argmax, "in_bfloat16")
CUSTOM_CALL(specformer_pack, pack_matrix, "transposed")
CUSTOM_CALL(specformer_byte_product, byte_product, "left_axis", "right_axis")
CUSTOM_CALL(specformer_rms_norm, norm_rows, "epsilon")
CUSTOM_CALL(specformer_rotate, rotate_rows)
CUSTOM_CALL(specformer_softmax, softmax_rows)
CUSTOM_CALL(specformer_swiglu, swiglu_rows, "gelu")
CUSTOM_CALL(specformer_zeros, lazy_zeros)
CUSTOM_CALL(specformer_write, write_cache)
CUSTOM_CALL(specformer_attend, attend_cache)
CUSTOM_CALL(specformer_layer, run_layer, "qkv_width", "epsilon", "gelu", "in_bfloat16", "residual_scale",
            "per_token", "renormalises")
CUSTOM_CALL(specformer_experts, run_experts, "per_token", "renormalises", "gelu", "in_bfloat16")
CUSTOM_CALL(specformer_sample, sample_rows, "softness")
