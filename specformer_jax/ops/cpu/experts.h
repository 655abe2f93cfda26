// A mixture of experts, as ops/experts.py defines it.
//
// All experts are one matrix, in which each has a range of columns. The rows are sorted by expert,
// so a chosen expert is read once, and the others not at all. Only products.cc includes this.
#pragma once
#include <numeric>

#include "layer.h"

struct Choice {
  int64_t expert;
  float weight;
  int64_t row;  // Among the sorted rows.
};

inline float dot(const float* x, const float* y, int64_t size) {
  Floats sums[4] = {};  // Several, or each addition would wait for the last.
  int64_t d = 0;
  for (; d + 4 * kLanes <= size; d += 4 * kLanes) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) sums[i] += load(x + d + i * kLanes) * load(y + d + i * kLanes);
  }
  Floats total = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  along(size - d, [&](int64_t rest, int n) { total += load(x + d + rest, n) * load(y + d + rest, n); });
  return sum_lanes(total);
}

// One token's experts, the likeliest first. Ties go to the lower index. A NaN spoils the weights.
inline void choose(const Router& router, float* logits, Choice* choices) {
  float* const end = logits + router.experts;
  const float peak = *std::max_element(logits, end);
  float all = 0, picked = 0;
  for (const float* logit = logits; logit < end; ++logit) all += std::exp(*logit - peak);
  for (int64_t rank = 0; rank < router.per_token; ++rank) {
    float* best = std::max_element(logits, end);
    choices[rank] = {best - logits, std::exp(*best - peak) / all};
    picked += choices[rank].weight;
    *best = -INFINITY;
  }
  for (Choice* choice = choices; choice < choices + router.per_token; ++choice) {
    if (router.renormalises) choice->weight /= picked;
    if (router.scales) choice->weight *= router.scales[choice->expert];
  }
}

// The sorted rows of one expert.
struct ExpertRows {
  int64_t expert, first, rows;
};

// Gives each choice its row, and lists the experts that have any.
inline std::vector<ExpertRows> sort_by_expert(std::vector<Choice>& choices, int64_t experts) {
  std::vector<int64_t> next(experts + 1);
  for (const Choice& choice : choices) ++next[choice.expert + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::vector<ExpertRows> groups;
  for (int64_t e = 0; e < experts; ++e) {
    if (next[e + 1] > next[e]) groups.push_back({e, next[e], next[e + 1] - next[e]});
  }
  for (Choice& choice : choices) choice.row = next[choice.expert]++;
  return groups;
}

// An expert may begin within a panel. Its outputs then begin as far into their rows.
inline int64_t output_offset(int64_t expert, int64_t outputs) { return expert * outputs % kPanel; }

// One parallel loop over all groups' panels, since an expert is too small for a loop of its own.
inline void multiply_groups(Pool& pool, Rows<> x, const std::vector<ExpertRows>& groups, Matrix matrix,
                            int64_t outputs, Rows<> y, bool in_bfloat16) {
  constexpr int kPartsAThread = 32;
  const int64_t parts = ceil_div(kPartsAThread * pool.size(), groups.size());
  pool.for_each(groups.size() * parts, [&](int64_t item) {
    const ExpertRows& group = groups[item / parts];
    const int64_t offset = output_offset(group.expert, outputs), columns = offset + outputs;
    const auto border = [&](int64_t part) {
      return std::min(ceil_div(columns, kPanel) * part / parts * kPanel, columns);
    };
    const int64_t begin = border(item % parts), end = border(item % parts + 1);
    if (begin == end) return;
    const Matrix part = matrix.columns(group.expert * outputs - offset + begin, end - begin);
    multiply(Pool::alone(), x.from(group.first), group.rows, part, y.from(group.first, begin), in_bfloat16);
  });
}

void mix_experts(Pool& pool, const Router& router, Matrix gate_up, Matrix down, Rows<> routed_by,
                 Rows<> x, int64_t rows, Rows<> y, bool gelu, bool in_bfloat16) {
  if (!rows) return;
  const int64_t width = gate_up.inputs, hidden = down.inputs, experts = router.experts;
  std::vector<Choice> choices(rows * router.per_token);
  thread_local Scratch scratch[3];
  const Rows<> logits = scratch[0].rows(rows, experts);
  const Rows<> in = scratch[1].rows(choices.size(), std::max(width, hidden));
  const Rows<> out = scratch[2].rows(choices.size(), std::max(width, 2 * hidden) + 2 * kPanel);

  pool.for_each_row(experts * rows, width, [&](int64_t item) {
    const int64_t expert = item / rows, row = item % rows;
    logits[row][expert] = dot(routed_by[row], router.matrix + expert * width, width);
  });
  pool.for_each_row(rows, experts * router.per_token, [&](int64_t row) {
    choose(router, logits[row], &choices[row * router.per_token]);
  });
  const std::vector<ExpertRows> groups = sort_by_expert(choices, experts);
  pool.for_each_row(choices.size(), width, [&](int64_t i) {
    std::copy_n(x[i / router.per_token], width, in[choices[i].row]);
  });
  multiply_groups(pool, in, groups, gate_up, 2 * hidden, out, in_bfloat16);
  pool.for_each_row(choices.size(), kSwigluCost * hidden, [&](int64_t i) {
    const auto [expert, weight, row] = choices[i];
    swiglu(out[row] + output_offset(expert, 2 * hidden), in[row], hidden, gelu);
  });
  multiply_groups(pool, in, groups, down, width, out, in_bfloat16);
  pool.for_each_row(rows, router.per_token * width, [&](int64_t row) {
    std::fill_n(y[row], width, 0.f);
    for (int64_t rank = 0; rank < router.per_token; ++rank) {
      const Choice& choice = choices[row * router.per_token + rank];
      add_scaled(y[row], out[choice.row] + output_offset(choice.expert, width), choice.weight, width);
    }
  });
}
