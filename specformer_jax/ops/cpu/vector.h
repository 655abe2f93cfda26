// The widest float vector of this processor, through the compiler's vector extensions.
#pragma once
#include <cstdint>
#include <cstring>
#include <initializer_list>

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

template <typename Vector = Floats>
inline Vector load(const void* from) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

inline void store(float* to, Floats v) { std::memcpy(to, &v, sizeof v); }

inline Floats splat(float x) { return x - Floats{}; }

inline Floats select(Ints mask, Floats yes, Floats no) {
  return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

inline bool any(Ints mask) {
  uint64_t words[kLanes / 2], found = 0;
  std::memcpy(words, &mask, sizeof mask);
  for (uint64_t word : words) found |= word;
  return found;
}

template <typename Vector>
inline auto sum_lanes(Vector v) {
  auto total = v[0];
  for (int i = 1; i < kLanes; ++i) total += v[i];
  return total;
}

constexpr float kRounder = 12582912.f;  // Adding 1.5 * 2^23 leaves an integer in the low bits.

// e^x for x <= 0, to float32 precision: 2^n times a Taylor series of the remainder.
inline Floats exp_nonpositive(Floats x) {
  const Ints underflows = x < -87.f;
  const Floats shifted = x * 1.44269504f + kRounder;
  const Floats n = shifted - kRounder;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts
  Floats series = splat(1.f / 5040);
#pragma GCC unroll 8
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f}) {
    series = series * r + term;
  }
  return select(underflows, Floats{}, (Floats)((Bits)series + ((Bits)shifted << 23)));
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
