// The small operations between matrix products, on one row each. XLA's own are several times slower.
#pragma once
#include <algorithm>
#include <cmath>

#include "vector.h"

// Calls `body(offset, lanes)` along a row. Only the last call may have fewer than kLanes.
// Inlined, the whole vectors' loads have a constant size, and need no call to memcpy.
template <typename Body>
[[gnu::flatten]] inline void along(int64_t size, const Body& body) {
  int64_t offset = 0;
  for (; offset + kLanes <= size; offset += kLanes) body(offset, kLanes);
  if (offset < size) body(offset, size - offset);
}

inline Floats load(const float* from, int lanes) {
  Floats v{};
  std::memcpy(&v, from, 4 * lanes);
  return v;
}

inline void store(float* to, Floats v, int lanes) { std::memcpy(to, &v, 4 * lanes); }

// Each in the low half of a lane.
inline Bits load_halves(const uint16_t* from, int lanes = kLanes) {
  Halves halves{};
  std::memcpy(&halves, from, 2 * lanes);
  return __builtin_convertvector(halves, Bits);
}

inline void widen(const uint16_t* bfloat16s, float* y, int64_t size) {
  along(size, [&](int64_t d, int n) { store(y + d, (Floats)(load_halves(bfloat16s + d, n) << 16), n); });
}

inline void rms_norm(const float* x, const float* scale, float* y, int64_t dim, float epsilon) {
  Floats squares{};
  along(dim, [&](int64_t d, int n) { squares += load(x + d, n) * load(x + d, n); });
  const float factor = 1 / std::sqrt(sum_lanes(squares) / dim + epsilon);
  along(dim, [&](int64_t d, int n) { store(y + d, load(x + d, n) * factor * load(scale + d, n), n); });
}

inline void rotate(const float* x, const float* cos, const float* sin, float* y, int64_t half) {
  along(half, [&](int64_t d, int n) {
    const Floats low = load(x + d, n), high = load(x + half + d, n);
    store(y + d, low * load(cos + d, n) - high * load(sin + d, n), n);
    store(y + half + d, high * load(cos + d, n) + low * load(sin + d, n), n);
  });
}

inline void swiglu(const float* gate_up, float* y, int64_t hidden) {
  along(hidden, [&](int64_t d, int n) {
    const Floats gate = load(gate_up + d, n);
    const Ints negative = gate < 0;
    const Floats decay = exp_nonpositive(select(negative, gate, -gate));
    const Floats sigmoid = select(negative, decay, splat(1)) / (1 + decay);
    store(y + d, gate * sigmoid * load(gate_up + hidden + d, n), n);
  });
}
