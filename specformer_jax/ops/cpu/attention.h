// Attention over pages of panels, which reads each row only as far as its queries see.
#pragma once
#include <cmath>

#include "matmul.h"

inline void put(float* line, int64_t column, int64_t, float x) { line[column] = x; }

inline void put(Pair* line, int64_t column, int64_t index, float x) {
  const uint32_t bits = load<uint32_t>(&x);
  (index % 2 ? line[column].second : line[column].first) = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline void put(Float16s* line, int64_t column, int64_t index, float x) {
  const int64_t place = index % 2 * kPanel + column;
  line[place / 2].halves[place % 2] = to_float16(x);
}

constexpr int kPageSize = 32;  // As `AttentionBackend.page_size`.
constexpr int kNullPage = 0;  // It holds zeros, and is never written.

// One row's part of the page table.
struct Pages {
  const int32_t* ids;
  int64_t count;
  int64_t operator[](int64_t index) const { return index < count ? ids[index] : kNullPage; }
};

// Keys are [page][head][kPageSize / kPanel][dim / kPer][kPanel] words, and values
// [page][head][dim / kPanel][kPageSize / kPer][kPanel].
template <typename Word>
struct Cache {
  static constexpr int kPer = std::is_same_v<Word, float> ? 1 : 2;
  Word *keys, *values;
  int64_t heads, dim;

  Word* key_panel(Pages pages, int64_t head, int64_t position) const {
    const int64_t block = pages[position / kPageSize] * heads + head;
    return keys + (block * kPageSize + position % kPageSize / kPanel * kPanel) * dim / kPer;
  }
  Word* value_line(Pages pages, int64_t head, int64_t column, int64_t position) const {
    const int64_t block = pages[position / kPageSize] * heads + head;
    const int64_t panel = block * ceil_div(dim, kPanel) + column / kPanel;
    return values + (panel * kPageSize + position % kPageSize) / kPer * kPanel;
  }
  void write(Pages pages, int64_t head, int64_t position, const float* key, const float* value) const {
    if (pages[position / kPageSize] == kNullPage) return;
    Word* panel = key_panel(pages, head, position);
    for (int64_t d = 0; d < dim; ++d) put(panel + d / kPer * kPanel, position % kPanel, d, key[d]);
    for (int64_t column = 0; column < dim; column += kPanel) {
      Word* line = value_line(pages, head, column, position);
      for (int c = 0; c < kPanel && column + c < dim; ++c) put(line, c, position, value[column + c]);
    }
  }
};

// y[rows] = x[rows] * panel, or with `adds`, the next terms of those sums. Pages are too short for
// the prefetching of `tile`, so this requests the same lines of a later page.
template <typename Word, int kRows = kTileRows>
[[gnu::always_inline]]
inline void page_tile(int rows, Rows<> x, const Word* panel, int64_t lines, Rows<> y, bool adds, Prefetch ahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return page_tile<Word, kRows - 1>(rows, x, panel, lines, y, adds, ahead);
  }
  Sums<kRows> sums = {};
  if (adds) {
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) sums[row][0] = load(y[row]), sums[row][1] = load(y[row] + kLanes);
  }
#pragma GCC unroll 2
  for (int64_t k = 0; k < lines; ++k, panel += kPanel, ahead.from += ahead.step) {
    fetch<kIntoL2>(uintptr_t(ahead.from), kLineBytes);
    add_line(sums, x, k, panel);
  }
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) store(y[row], sums[row][0]), store(y[row] + kLanes, sums[row][1]);
}

template <typename Word>
void page_tiles(int rows, Rows<> x, const Word* panel, int64_t lines, Rows<> y, bool adds, const Word* later) {
  // Divided once at most, since a tile is only a few hundred cycles long.
  const int count = ceil_div(rows, kTileRows), each = count == 1 ? rows : ceil_div(rows, count);
  Prefetch ahead = count == 1 ? share_of(later, lines, 0, 1) : share_of(later, lines, 0, count);
  for (int begin = 0; begin < rows; begin += each, ahead.from += lines * ahead.step) {
    page_tile(std::min(each, rows - begin), x.from(begin), panel, lines, y.from(begin), adds, ahead);
  }
}

// One row's tokens in a flat batch: `count` of them, from position `start`.
struct Run {
  Pages pages;
  int64_t start, count;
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

// Queries that share a sequence and a key head, and so one reading of its cache.
template <typename Word>
struct QueryBlock {
  static constexpr int kPer = Cache<Word>::kPer;
  const Cache<Word>& cache;
  Pages pages;
  int64_t head;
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
  int page_count() const { return last / kPageSize - begin / kPageSize + 1; }
  int page_start(int page) const { return std::max(begin, (begin / kPageSize + page) * kPageSize); }
  int page_last(int page) const { return std::min(last, page_start(page + 1) - 1); }
  int value_panels() const { return ceil_div(cache.dim, kPanel); }
  int64_t room() const { return (key_panels() + value_panels()) * kPanel; }

  // `memory` has a row of `room()` for each query.
  void start(Rows<> memory) {
    scores = memory, vectors = memory.from(0, key_panels() * kPanel);
    for (int q = 0; q < count; ++q) std::copy_n(queries[q].vector, cache.dim, vectors[q]);
  }

  // `page` counts from the first that the queries see. Past the last, there is nothing to do.
  void score(int page) {
    for (int64_t position = page_start(page); position <= page_last(page); position += kPanel) {
      page_tiles(count, vectors, cache.key_panel(pages, head, position), cache.dim / kPer,
                 scores.from(0, position - begin), false, cache.key_panel(pages, head, position + kPageSize));
    }
  }

  void weigh(int q) {
    const int end = begin + key_panels() * kPanel;
    totals[q] = softmax_weights(scores[q], begin, end, queries[q], 1 / std::sqrt(float(cache.dim)));
  }

  // Adds a page's terms to one panel of the sums, which take the place of the vectors.
  void mix(int page, int64_t column) {
    const int64_t position = page_start(page);
    if (position > last) return;
    page_tiles(count, scores.from(0, position - begin), cache.value_line(pages, head, column, position),
               (page_last(page) - position) / kPer + 1, vectors.from(0, column), page > 0,
               cache.value_line(pages, head, column, page_start(page + 1)));
    if (page_last(page) < last) return;
    for (int q = 0; q < count; ++q) {
      const float scale = 1 / totals[q];
      for (int64_t c = column; c < std::min(column + kPanel, cache.dim); ++c) {
        queries[q].result[c] = vectors[q][c] * scale;
      }
    }
  }
};

template <typename Word>
void attend_alone(QueryBlock<Word>& block) {
  thread_local Scratch scratch;
  block.start(scratch.rows(block.count, block.room()));
  for (int page = 0; page < block.page_count(); ++page) block.score(page);
  for (int q = 0; q < block.count; ++q) block.weigh(q);
  for (int page = 0; page < block.page_count(); ++page) {
    for (int64_t column = 0; column < block.cache.dim; column += kPanel) block.mix(page, column);
  }
}

// All threads work on each block. Every sum keeps its order, so the results are the same bits.
// The heads of a page lie side by side, so a thread reads them together, in one run of memory.
template <typename Word>
void attend_together(Pool& pool, std::vector<QueryBlock<Word>>& blocks, int64_t room) {
  const int64_t count = blocks.size(), panels = blocks[0].value_panels();
  int pages = 0;
  for (const auto& block : blocks) pages = std::max(pages, block.page_count());
  thread_local Scratch scratch;
  const Rows<> memory = scratch.rows(count * kBlockQueries, room);
  for (int64_t i = 0; i < count; ++i) blocks[i].start(memory.from(i * kBlockQueries));
  pool.for_each(pages, [&](int64_t page) {
    for (auto& block : blocks) block.score(page);
  });
  pool.for_each(count * kBlockQueries, [&](int64_t i) {
    QueryBlock<Word>& block = blocks[i / kBlockQueries];
    if (i % kBlockQueries < block.count) block.weigh(i % kBlockQueries);
  });
  pool.for_each_share(count * panels, [&](int64_t begin, int64_t end) {
    for (int page = 0; page < pages; ++page) {
      for (int64_t i = begin; i < end; ++i) blocks[i / panels].mix(page, i % panels * kPanel);
    }
  });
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
      QueryBlock<Word> block{cache, run.pages, i / parts};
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

// See products.cc and quantized.cc.
extern template void attend(Pool&, const Cache<float>&, const Runs&, int64_t, Rows<>, Rows<>);
extern template void attend(Pool&, const Cache<Pair>&, const Runs&, int64_t, Rows<>, Rows<>);
extern template void attend(Pool&, const Cache<Float16s>&, const Runs&, int64_t, Rows<>, Rows<>);
