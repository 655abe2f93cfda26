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

constexpr int kBlockQueries = 36;

// Queries that share a slot and a key head, and so one reading of its cache.
template <typename Word>
struct QueryBlock {
  static constexpr int kPer = Cache<Word>::kPer;
  const Cache<Word>& cache;
  int64_t slot, head;
  int count = 0;
  Query queries[kBlockQueries];
  int begin = INT32_MAX, last = 0;  // Together they see no other positions.
  float totals[kBlockQueries];
  Rows<> vectors, scores;

  void add(const Query& query) {
    queries[count++] = query;
    begin = std::min(begin, query.first / kPanel * kPanel), last = std::max(last, query.last);
  }

  int key_panels() const { return (last - begin) / kPanel + 1; }
  int64_t room() const { return cache.dim + key_panels() * kPanel; }

  // `memory` has a row of `room()` for each query.
  void start(Rows<> memory) {
    scores = memory, vectors = memory.from(0, key_panels() * kPanel);
    for (int q = 0; q < count; ++q) std::copy_n(queries[q].vector, cache.dim, vectors[q]);
  }

  void score(int part, int parts) {
    const int64_t lines = cache.dim / kPer;
    for (int i = key_panels() * part / parts; i < key_panels() * (part + 1) / parts; ++i) {
      const Word* panel = cache.key_panel(slot, head, begin + i * kPanel);
      tiles(count, vectors, panel, lines, scores.from(0, i * kPanel), kPanel, panel + 2 * lines * kPanel);
    }
  }

  void weigh(int q) {
    const int end = begin + key_panels() * kPanel;
    totals[q] = softmax_weights(scores[q], begin, end, queries[q], 1 / std::sqrt(float(cache.dim)));
  }

  // Gives the results' columns of one panel.
  void mix(int64_t column) {
    const Word* panel = cache.value_line(slot, head, column, begin);
    const int64_t lines = (last - begin) / kPer + 1, columns = std::min<int64_t>(kPanel, cache.dim - column);
    float sums[kBlockQueries][kPanel];
    tiles(count, scores, panel, lines, {sums[0], kPanel}, kPanel,
          cache.value_line(slot, head, column + kPanel, begin));
    for (int q = 0; q < count; ++q) {
      const float scale = 1 / totals[q];
      for (int64_t c = 0; c < columns; ++c) queries[q].result[column + c] = sums[q][c] * scale;
    }
  }
};

template <typename Word>
void attend_alone(QueryBlock<Word>& block) {
  thread_local Scratch scratch;
  block.start(scratch.rows(block.count, block.room()));
  block.score(0, 1);
  for (int q = 0; q < block.count; ++q) block.weigh(q);
  for (int64_t column = 0; column < block.cache.dim; column += kPanel) block.mix(column);
}

// All threads work on each block. Every sum keeps its order, so the results are the same bits.
template <typename Word>
void attend_together(Pool& pool, std::vector<QueryBlock<Word>>& blocks, int64_t room) {
  const int64_t count = blocks.size(), parts = pool.size(), panels = ceil_div(blocks[0].cache.dim, kPanel);
  thread_local Scratch scratch;
  const Rows<> memory = scratch.rows(count * kBlockQueries, room);
  for (int64_t i = 0; i < count; ++i) blocks[i].start(memory.from(i * kBlockQueries));
  pool.for_each(count * parts, [&](int64_t i) { blocks[i / parts].score(i % parts, parts); });
  pool.for_each(count * kBlockQueries, [&](int64_t i) {
    QueryBlock<Word>& block = blocks[i / kBlockQueries];
    if (i % kBlockQueries < block.count) block.weigh(i % kBlockQueries);
  });
  pool.for_each(count * panels, [&](int64_t i) { blocks[i / panels].mix(i % panels * kPanel); });
}

// `queries` and `results` have a row for each token, which starts with its `heads` vectors.
template <typename Word>
void attend(Pool& pool, const Cache<Word>& cache, const Runs& runs, int64_t heads, Rows<> queries,
            Rows<> results) {
  const int64_t group = heads / cache.heads;
  std::vector<QueryBlock<Word>> blocks;
  int64_t room = 0;
  for (const Run& run : runs) {
    const int64_t count = run.count * group, parts = ceil_div(count, kBlockQueries);
    for (int64_t i = 0; i < cache.heads * parts; ++i) {
      QueryBlock<Word> block{cache, run.slot, i / parts};
      for (int64_t q = count * (i % parts) / parts; q < count * (i % parts + 1) / parts; ++q) {
        const int64_t t = q / group, column = (block.head * group + q % group) * cache.dim;
        const int32_t last = run.start + t;
        block.add({queries[run.token + t] + column, results[run.token + t] + column,
                   std::clamp(run.first[t], 0, last), last});
      }
      room = std::max(room, block.room());
      blocks.push_back(block);
    }
  }
  // A few blocks leave threads idle. Sharing one repays the waits if it is long, or the threads many.
  const int64_t count = blocks.size(), threads = pool.size();
  if (count % threads && count < 3 * threads && room * threads > 1536) {
    return attend_together(pool, blocks, room);
  }
  pool.for_each(count, [&](int64_t i) { attend_alone(blocks[i]); });
}

// See products.cc.
extern template void attend(Pool&, const Cache<float>&, const Runs&, int64_t, Rows<>, Rows<>);
extern template void attend(Pool&, const Cache<Pair>&, const Runs&, int64_t, Rows<>, Rows<>);
