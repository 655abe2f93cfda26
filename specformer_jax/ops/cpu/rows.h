// The small operations between matrix products, on one row each. XLA's own are several times slower.
#pragma once
#include <algorithm>
#include <cmath>
#include <vector>

#include "vector.h"

// Rows of words, `stride` apart.
template <typename Word = float>
struct Rows {
  Word* data;
  int64_t stride;
  Word* operator[](int64_t row) const { return data + row * stride; }
  Rows from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, stride}; }
};

// Memory that a thread keeps between calls. Each call of `rows` ends the use of the last.
class Scratch {
 public:
  // An odd number of vectors apart, so that the rows spread over the sets of L1.
  template <typename Word = float>
  Rows<Word> rows(int64_t count, int64_t size) {
    static_assert(sizeof(Word) == sizeof(float));
    const int64_t vectors = ceil_div(size, kLanes) | 1;
    memory_.resize(std::max<size_t>(memory_.size(), count * vectors));
    return {reinterpret_cast<Word*>(memory_.data()), vectors * kLanes};
  }

 private:
  std::vector<Floats> memory_;
};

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

inline void add_scaled(float* to, const float* x, float scale, int64_t size) {
  along(size, [&](int64_t d, int n) { store(to + d, load(to + d, n) + scale * load(x + d, n), n); });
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

inline int64_t first_largest(const float* x, int64_t size) {
  const int64_t whole = size / kLanes * kLanes;
  Floats peaks = splat(-INFINITY);
  Ints where{};
  for (int64_t i = 0; i < whole; i += kLanes) {
    const Ints higher = load(x + i) > peaks;
    peaks = select(higher, load(x + i), peaks);
    where = (higher & int32_t(i)) | (~higher & where);
  }
  int64_t best = 0;
  const auto offer = [&](int64_t i) {
    if (x[i] > x[best] || (x[i] == x[best] && i < best)) best = i;
  };
  for (int lane = 0; whole && lane < kLanes; ++lane) offer(where[lane] + lane);
  for (int64_t i = whole; i < size; ++i) offer(i);
  return best;
}

inline void softmax(const float* x, float* y, int64_t size) {
  const float peak = x[first_largest(x, size)];
  Floats totals{};
  along(size, [&](int64_t d, int n) {
    store(y + d, exp_nonpositive(load(x + d, n) - peak), n);
    totals += load(y + d, n);
  });
  const float factor = 1 / sum_lanes(totals);
  along(size, [&](int64_t d, int n) { store(y + d, load(y + d, n) * factor, n); });
}

constexpr int kSwigluCost = 4;  // For each value, against a norm.

// GELU's tanh form is x * sigmoid(cubic), where SiLU is x * sigmoid(x).
inline void swiglu(const float* gate_up, float* y, int64_t hidden, bool gelu) {
  along(hidden, [&](int64_t d, int n) {
    const Floats gate = load(gate_up + d, n);
    const Floats z = gelu ? 1.59576912f * gate * (1 + 0.044715f * gate * gate) : gate;
    const Ints negative = z < 0;
    const Floats decay = exp_nonpositive(select(negative, z, -z));
    const Floats sigmoid = select(negative, decay, splat(1)) / (1 + decay);
    store(y + d, gate * sigmoid * load(gate_up + hidden + d, n), n);
  });
}
