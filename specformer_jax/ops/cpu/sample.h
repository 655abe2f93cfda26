// Picks a token as sampling/sampler.py does, with the noise of sampling/noise.py.
//
// The best of logit + Gumbel noise is the best of probability / E, where E = -log(1 - u) >= u.
// So probability / u bounds a token's score, and the logarithm is needed for only a few tokens.
#pragma once
#include <functional>

#include "rows.h"

struct Settings {
  float temperature, top_k, top_p, min_p;
};

inline Bits mix(Bits x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

inline Floats uniform(Bits tokens, const uint32_t* key) {
  const Bits bits = mix(mix(tokens * 0x9E3779B9u + key[0]) ^ key[1]);
  return (__builtin_convertvector((Ints)(bits >> 1), Floats) + .5f) * 0x1p-31f;
}

constexpr int32_t kNotFinite = -2;

// Minus infinity only rules a token out.
inline bool has_nan_or_overflow(const float* x, int64_t size) {
  Ints found{};
  along(size, [&](int64_t i, int n) { found |= ~(load(x + i, n) < INFINITY); });
  return any(found);
}

// The column that is picked.
inline int64_t sample(const float* logits, const int32_t* tokens, int64_t size, Settings settings,
                      const uint32_t* key) {
  const int64_t likeliest = first_largest(logits, size);
  if (settings.temperature == 0) return likeliest;

  // Probabilities relative to the likeliest, and zero outside the top k.
  float floor = -INFINITY;
  thread_local Scratch scratch;
  float* mass = scratch.rows(1, size + kLanes)[0];
  if (settings.top_k > 0 && settings.top_k < size) {
    float* end = mass + int64_t(settings.top_k);
    floor = std::partial_sort_copy(logits, logits + size, mass, end, std::greater<>())[-1];
  }
  const float peak = logits[likeliest], cooling = 1 / std::max(settings.temperature, 1e-20f);
  along(size, [&](int64_t i, int n) {
    const Floats x = load(logits + i, n);
    store(mass + i, select(x >= floor, exp_nonpositive((x - peak) * cooling), Floats{}));
  });
  std::fill_n(mass + size, kLanes, 0);

  const auto mass_above = [&](float level) {
    Floats total{};
    along(size, [&](int64_t i, int) { total += select(load(mass + i) > level, load(mass + i), Floats{}); });
    return sum_lanes(total);
  };
  const float budget = settings.top_p < 1 ? settings.top_p * mass_above(0) : INFINITY;
  for (float least = settings.min_p;;) {
    int64_t winner = likeliest;
    float best = 0;
    along(size, [&](int64_t i, int n) {
      const Floats p = load(mass + i), u = uniform((Bits)load((const float*)tokens + i, n), key);
      const Ints hopeful = (p >= least) & (p > best * u);
      if (!any(hopeful)) return;
      for (int lane = 0; lane < n; ++lane) {
        const float score = hopeful[lane] ? p[lane] / -std::log1p(-std::min(u[lane], 1 - 0x1p-24f)) : 0;
        if (score > best) best = score, winner = i + lane;
      }
    });
    // A winner outside the nucleus rules out itself and all below.
    if (settings.top_p == 1 || !(mass[winner] < 1 && mass_above(mass[winner]) >= budget)) return winner;
    least = std::nextafter(mass[winner], 1.f);
  }
}

// The winner's share of softmax((logits + temperature * noise) / softness), as in sample_draft.
inline float confidence(const float* logits, const int32_t* tokens, int64_t size, Settings settings,
                        const uint32_t* key, int64_t winner, float softness) {
  const auto noise = [&](float u) {
    return -settings.temperature * std::log(-std::log1p(-std::min(u, 1 - 0x1p-24f)));
  };
  const float best = logits[winner] + noise(uniform(Bits{} + uint32_t(tokens[winner]), key)[0]);
  // A token further behind would need rare noise to count, and is spared the logarithms.
  const float floor = best - 8 * softness - 6 * settings.temperature;
  Floats total{};
  along(size, [&](int64_t i, int n) {
    Floats x = load(logits + i, n);
    for (int lane = n; lane < kLanes; ++lane) x[lane] = -INFINITY;
    if (!any(x > floor)) return;
    if (settings.temperature > 0) {
      const Floats u = uniform((Bits)load((const float*)tokens + i, n), key);
      for (int lane = 0; lane < n; ++lane) x[lane] += x[lane] > floor ? noise(u[lane]) : 0;
    }
    // Only a token that the filters rule out can be ahead of the winner.
    total += select(x <= best + 1e-4f, exp_nonpositive((x - best) / softness), Floats{});
  });
  return 1 / std::max(sum_lanes(total), 1.f);
}
