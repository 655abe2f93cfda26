// Attention over a cache of panels, which reads each row only as far as its queries see.
#pragma once
#include <cmath>

#include "matmul.h"

inline void put(float* line, int64_t column, int64_t, float x) { line[column] = x; }

inline void put(Pair* line, int64_t column, int64_t index, float x) {
  const uint32_t bits = load<uint32_t>(&x);
  (index % 2 ? line[column].second : line[column].first) = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Keys are [slot][head][length / kPanel][dim / kPer][kPanel] words, and values
// [slot][head][dim / kPanel][length / kPer][kPanel].
template <typename Word>
struct Cache {
  static constexpr int kPer = std::is_same_v<Word, Pair> ? 2 : 1;
  Word *keys, *values;
  int64_t heads, length, dim;

  Word* key_panel(int64_t slot, int64_t head, int64_t position) const {
    return keys + ((slot * heads + head) * length + position / kPanel * kPanel) * dim / kPer;
  }
  Word* value_line(int64_t slot, int64_t head, int64_t column, int64_t position) const {
    const int64_t panel = (slot * heads + head) * ceil_div(dim, kPanel) + column / kPanel;
    return values + (panel * length + position) / kPer * kPanel;
  }
  void write(int64_t slot, int64_t head, int64_t position, const float* key,
             const float* value) const {
    Word* panel = key_panel(slot, head, position);
    for (int64_t d = 0; d < dim; ++d) put(panel + d / kPer * kPanel, position % kPanel, d, key[d]);
    for (int64_t column = 0; column < dim; column += kPanel) {
      Word* line = value_line(slot, head, column, position);
      for (int c = 0; c < kPanel && column + c < dim; ++c) put(line, c, position, value[column + c]);
    }
  }
};

// One row's tokens in a flat batch: `count` of them, from position `start`.
struct Run {
  int64_t slot, start, count;
  int64_t token;         // The first one's place in the flat batch.
  const int32_t* first;  // The earliest position that each sees.
};
using Runs = std::vector<Run>;

struct Query {
  const float* vector;
  float* result;
  int32_t first, last;  // The positions that it sees.
};

// Turns the scores of positions [begin, end) into weights, zero where unseen. Returns their sum.
inline float softmax_weights(float* scores, int begin, int end, const Query& query, float scale) {
  std::fill(scores, scores + (query.first - begin), -INFINITY);
  std::fill(scores + (query.last + 1 - begin), scores + (end - begin), -INFINITY);
  Floats peaks = splat(-INFINITY), total{};
  for (int i = 0; i < end - begin; i += kLanes) {
    const Floats v = load(scores + i);
    peaks = select(v > peaks, v, peaks);
  }
  float peak = peaks[0];
  for (int lane = 1; lane < kLanes; ++lane) peak = std::max(peak, peaks[lane]);
  for (int i = 0; i < end - begin; i += kLanes) {
    const Floats weights = exp_nonpositive((load(scores + i) - peak) * scale);
    store(scores + i, weights);
    total += weights;
  }
  return sum_lanes(total);
}

// Answers up to kTileRows queries that share a slot and a key head.
template <typename Word>
void attend_tile(const Cache<Word>& cache, int64_t slot, int64_t head, const Query* queries, int count) {
  constexpr int kPer = Cache<Word>::kPer;
  int first = queries[0].first, last = queries[0].last;
  for (int q = 1; q < count; ++q) {
    first = std::min(first, queries[q].first), last = std::max(last, queries[q].last);
  }
  const int begin = first / kPanel * kPanel, end = (last / kPanel + 1) * kPanel;
  const int64_t dim = cache.dim;

  thread_local Scratch scratch[2];
  const Rows<> vectors = scratch[0].rows(count, dim), scores = scratch[1].rows(count, end - begin);
  for (int q = 0; q < count; ++q) std::copy_n(queries[q].vector, dim, vectors[q]);

  for (int position = begin; position < end; position += kPanel) {
    const Word* panel = cache.key_panel(slot, head, position);
    tile(count, vectors, panel, dim / kPer, scores.from(0, position - begin), kPanel,
         just_ahead(panel, dim / kPer));
  }
  float totals[kTileRows];
  for (int q = 0; q < count; ++q) {
    totals[q] = softmax_weights(scores[q], begin, end, queries[q], 1 / std::sqrt(float(dim)));
  }
  for (int64_t column = 0; column < dim; column += kPanel) {
    const Word* panel = cache.value_line(slot, head, column, begin);
    const int64_t lines = (last - begin) / kPer + 1;
    tile(count, scores, panel, lines, vectors.from(0, column), std::min<int64_t>(kPanel, dim - column),
         just_ahead(panel, lines));
  }
  for (int q = 0; q < count; ++q) {
    const float scale = 1 / totals[q];
    for (int64_t d = 0; d < dim; ++d) queries[q].result[d] = vectors[q][d] * scale;
  }
}

// `queries` and `results` have a row for each token, which starts with its `heads` vectors.
template <typename Word>
void attend(Pool& pool, const Cache<Word>& cache, const Runs& runs, int64_t heads, Rows<> queries,
            Rows<> results) {
  const int64_t group = heads / cache.heads;
  int64_t tiles = 0;
  for (const Run& run : runs) tiles = std::max(tiles, ceil_div(run.count * group, kTileRows));
  pool.for_each(runs.size() * cache.heads * tiles, [&](int64_t item) {
    const Run& run = runs[item / tiles / cache.heads];
    const int64_t head = item / tiles % cache.heads, count = run.count * group;
    const int64_t begin = count * (item % tiles) / tiles, end = count * (item % tiles + 1) / tiles;
    Query part[kTileRows];
    for (int64_t q = begin; q < end; ++q) {
      const int64_t t = q / group, column = (head * group + q % group) * cache.dim;
      const int32_t last = run.start + t;
      part[q - begin] = {queries[run.token + t] + column, results[run.token + t] + column,
                         std::clamp(run.first[t], 0, last), last};
    }
    if (begin < end) attend_tile(cache, run.slot, head, part, end - begin);
  });
}

// See products.cc.
extern template void attend(Pool&, const Cache<float>&, const Runs&, int64_t, Rows<>, Rows<>);
extern template void attend(Pool&, const Cache<Pair>&, const Runs&, int64_t, Rows<>, Rows<>);
