// A decoder layer in one call, as DecoderLayer in models/layers/decoder.py defines it.
//
// Between separate calls, XLA's bookkeeping would leave all threads but one idle for a fifth of a step.
#pragma once
#include "attention.h"
#include "linear.h"

struct Router {
  const float* matrix;  // [experts][width]. Null: the layer has no experts.
  const float* scales;  // Of each expert's weight, or null.
  int64_t experts, per_token;
  bool renormalises;
};

// `y` is the weighted sum of each row's experts, added up by rank. See experts.h.
void mix_experts(Pool& pool, const Router& router, Matrix gate_up, Matrix down, Rows<> routed_by,
                 Rows<> x, int64_t rows, Rows<> y, bool gelu, bool in_bfloat16);

// Biases, and all but the first two scales, are null where the model has none.
struct Layer {
  Matrix qkv, out, gate_up, down;
  const float *qkv_bias, *out_bias, *gate_up_bias, *down_bias;
  const float *attention_scale, *mlp_scale, *query_scale, *key_scale;
  const float *attention_post_scale, *mlp_post_scale;
  float epsilon;
  bool gelu, in_bfloat16;
  float residual_scale;
  Router router;  // With one, gate_up and down hold all the experts.
};

// One row for each token of the batch. It may cover only the start of a head, or none of it.
struct Angles {
  Rows<> cos, sin;
};

inline void add(float* to, const float* x, int64_t size) {
  if (x) along(size, [&](int64_t d, int n) { store(to + d, load(to + d, n) + load(x + d, n), n); });
}

// Finishes the queries in place, and puts the keys and values in the cache.
template <typename Word>
void place_heads(Pool& pool, const Layer& layer, const Cache<Word>& cache, const Runs& runs,
                 Angles angles, Rows<> qkv) {
  const int64_t dim = cache.dim, heads = layer.out.inputs / dim, group = heads / cache.heads;
  pool.for_each(runs.size() * cache.heads, [&](int64_t item) {
    const Run& run = runs[item / cache.heads];
    const int64_t kv_head = item % cache.heads;
    for (int64_t t = 0; t < run.count; ++t) {
      const auto biased = [&](int64_t head) {
        float* x = qkv[run.token + t] + head * dim;
        if (layer.qkv_bias) add(x, layer.qkv_bias + head * dim, dim);
        return x;
      };
      const auto turned = [&](float* x, const float* scale) {
        if (scale) rms_norm(x, scale, x, dim, layer.epsilon);
        rotate(x, angles.cos[run.token + t], angles.sin[run.token + t], x, angles.cos.stride);
        return x;
      };
      for (int64_t q = 0; q < group; ++q) turned(biased(kv_head * group + q), layer.query_scale);
      cache.write(run.pages, kv_head, run.start + t, turned(biased(heads + kv_head), layer.key_scale),
                  biased(heads + cache.heads + kv_head));
    }
  });
}

// Updates `y` in place, and leaves the padding after the runs' tokens as it is.
template <typename Word>
void decoder_layer(Pool& pool, const Layer& layer, const Cache<Word>& cache, const Runs& runs,
                   Angles angles, Rows<> y) {
  const int64_t rows = runs.empty() ? 0 : runs.back().token + runs.back().count;
  const int64_t width = layer.qkv.inputs, hidden = layer.down.inputs;
  thread_local Scratch scratch[2];
  const int64_t widest = std::max({layer.qkv.outputs, 2 * hidden, width});
  const Rows<> in = scratch[0].rows(rows, std::max({width, layer.out.inputs, hidden}));
  const Rows<> out = scratch[1].rows(rows, widest);
  const auto project = [&](Matrix matrix) { multiply(pool, in, rows, matrix, out, layer.in_bfloat16); };
  const auto add_to_residual = [&](int64_t row, const float* bias, const float* post_scale) {
    add(out[row], bias, width);
    if (post_scale) rms_norm(out[row], post_scale, out[row], width, layer.epsilon);
    add_scaled(y[row], out[row], layer.residual_scale, width);
  };

  pool.for_each_row(rows, width, [&](int64_t row) {
    rms_norm(y[row], layer.attention_scale, in[row], width, layer.epsilon);
  });
  project(layer.qkv);
  place_heads(pool, layer, cache, runs, angles, out);
  attend(pool, cache, runs, layer.out.inputs / cache.dim, out, in);
  project(layer.out);
  pool.for_each_row(rows, width, [&](int64_t row) {
    add_to_residual(row, layer.out_bias, layer.attention_post_scale);
    rms_norm(y[row], layer.mlp_scale, in[row], width, layer.epsilon);
  });
  if (layer.router.matrix) {
    mix_experts(pool, layer.router, layer.gate_up, layer.down, in, in, rows, out, layer.gelu, layer.in_bfloat16);
  } else {
    project(layer.gate_up);
    pool.for_each_row(rows, kSwigluCost * hidden, [&](int64_t row) {
      add(out[row], layer.gate_up_bias, 2 * hidden);
      swiglu(out[row], in[row], hidden, layer.gelu);
    });
    project(layer.down);
  }
  pool.for_each_row(rows, width, [&](int64_t row) {
    add_to_residual(row, layer.down_bias, layer.mlp_post_scale);
  });
}

// See products.cc and quantized.cc.
extern template void decoder_layer(Pool&, const Layer&, const Cache<float>&, const Runs&, Angles, Rows<>);
extern template void decoder_layer(Pool&, const Layer&, const Cache<Pair>&, const Runs&, Angles, Rows<>);
extern template void decoder_layer(Pool&, const Layer&, const Cache<Float16s>&, const Runs&, Angles, Rows<>);
