// Requests a panel's lines ahead of their use. A few rows' product is bound by how fast they come.
#pragma once
#include "rows.h"

constexpr int kPanel = 2 * kLanes;
template <typename Word>
constexpr int kLineBytesOf = sizeof(Word) * kPanel;
constexpr int kLineBytes = kLineBytesOf<float>;
constexpr int kPageBytes = 4096;

constexpr int kIntoL1 = 3, kIntoL2 = 2;

// A tile of up to kMostRowsIntoL1 rows fetches straight into L1, and any other in two stages.
#if defined(__SSE4A__) && defined(__AVX512F__)  // Only AMD has the first.
// On a Zen 5, a second request for each line costs up to a sixth of the bandwidth.
constexpr int kPagesAtOnce = 1, kFarBytes = 10240, kNearBytes = 1024, kMostRowsIntoL1 = 12;
#elif defined(__SSE4A__)
constexpr int kPagesAtOnce = 1, kFarBytes = 10240, kNearBytes = 1024, kMostRowsIntoL1 = 1;
#elif defined(__AVX512F__)
// The hardware follows each page on its own, so reading several in turn keeps more in flight.
constexpr int kPagesAtOnce = 4, kFarBytes = 20480, kNearBytes = 1024, kMostRowsIntoL1 = 0;
#else  // With narrower lines, working out those addresses costs more than it saves.
constexpr int kPagesAtOnce = 1, kFarBytes = 10240, kNearBytes = 0, kMostRowsIntoL1 = 0;
#endif

// Memory to request while a tile is computed: `step` more bytes for each line of the panel.
struct Prefetch {
  const char* from;
  int64_t step;
};

template <int kLocality>
[[gnu::always_inline]] inline void fetch(uintptr_t from, int bytes) {
  for (int byte = 0; byte < bytes; byte += 64) {
    __builtin_prefetch(reinterpret_cast<const char*>(from + byte), 0, kLocality);
  }
}

// What is `ahead` comes from memory, and what closely follows `line` from L2. A share of a later
// panel, which has a shorter step, would not stay in L1.
template <int kRows, typename Word>
[[gnu::always_inline]] inline void prefetch_line(Prefetch ahead, const Word* line) {
  constexpr int kBytes = kLineBytesOf<Word>;
  const uintptr_t address = uintptr_t(ahead.from);
  if (kRows <= kMostRowsIntoL1 && (kRows == 1 || ahead.step == kBytes)) return fetch<kIntoL1>(address, kBytes);
  constexpr uintptr_t kBlockBytes = kPagesAtOnce * kPageBytes;
  const uintptr_t turn = address % kBlockBytes / kBytes;
  const uintptr_t in_turns = turn % kPagesAtOnce * kPageBytes + turn / kPagesAtOnce * kBytes;
  const uintptr_t wanted = kPagesAtOnce > 1 ? address - address % kBlockBytes + in_turns : address;
  fetch<kIntoL2>(wanted, kBytes);
  if (kNearBytes) fetch<kIntoL1>(uintptr_t(line) + kNearBytes, kBytes);
}

// Fetches the first `ahead` bytes of a panel now, unless this thread has just read up to it.
inline void start_stream(const char* start, int64_t size, int ahead) {
  thread_local const char* reached;
  if (start != reached) fetch<kMostRowsIntoL1 ? kIntoL1 : kIntoL2>(uintptr_t(start), ahead);
  reached = start + size;
}

// For a panel of so many lines.
template <typename Word>
Prefetch just_ahead(const Word* panel, int64_t lines) {
  const char* start = reinterpret_cast<const char*>(panel);
  start_stream(start, lines * kLineBytesOf<Word>, kFarBytes);
  return {start + kFarBytes, kLineBytesOf<Word>};
}

// Several tiles of one panel share the loading of a later one, which hides it behind their work.
template <typename Word>
Prefetch share_of(const Word* later, int64_t lines, int tile, int tiles) {
  constexpr int kBytes = kLineBytesOf<Word>;
  return {reinterpret_cast<const char*>(later) + lines * kBytes * tile / tiles, ceil_div(kBytes, tiles)};
}

// Another core may hold a tile's lines, and the pool's next atomic would wait for the stores.
[[gnu::always_inline]] inline void prefetch_outputs(Rows<> y, int rows) {
  for (int row = 0; row < rows; ++row) {
    __builtin_prefetch(y[row], 1), __builtin_prefetch(y[row] + kPanel - 1, 1);
  }
}
