// Rounds a drafter's weights to four bits, with a scale and an offset fitted to each group.
//
// That leaves less error than Q4_0, in as many bytes. Each lane of a vector works on one group.
#pragma once
#include "quantized.h"

constexpr float kTopCode = 15;
constexpr int kFittingRounds = 2;

// kLanes groups of one row. Past the row's end, its last group is repeated.
struct GroupsInLanes {
  Floats weights[kGroup];

  GroupsInLanes(const uint16_t* bfloat16s, int64_t first, int64_t groups) {
    uint32_t pairs[kGroup / 2][kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const uint16_t* group = bfloat16s + std::min(first + lane, groups - 1) * kGroup;
#pragma GCC unroll 16
      for (int i = 0; i < kGroup / 2; ++i) pairs[i][lane] = load<uint32_t>(group + 2 * i);
    }
    for (int i = 0; i < kGroup / 2; ++i) {
      weights[2 * i] = (Floats)(load<Bits>(pairs[i]) << 16);
      weights[2 * i + 1] = (Floats)(load<Bits>(pairs[i]) & 0xffff0000u);
    }
  }
};

inline Floats nearest_whole(Floats x) { return x + kRounder - kRounder; }

inline Floats inverse_or_zero(Floats x) { return select(x > 1e-30f, 1 / x, Floats{}); }

inline Floats nearest_code(Floats weight, Floats offset, Floats inverse) {
  const Floats code = (weight - offset) * inverse, above = code > 0 ? code : Floats{};
  return nearest_whole(above < kTopCode ? above : splat(kTopCode));
}

// From the range of the weights, by turns of rounding and of least squares.
inline Scaling fit(const GroupsInLanes& groups) {
  Floats low = groups.weights[0], high = low, total{};
  for (Floats w : groups.weights) low = w < low ? w : low, high = w > high ? w : high, total += w;
  Scaling by{(high - low) / kTopCode, low};
  for (int round = 0; round < kFittingRounds; ++round) {
    const Floats inverse = inverse_or_zero(by.scale);
    Floats codes{}, squares{}, products{};
    for (Floats w : groups.weights) {
      const Floats code = nearest_code(w, by.offset, inverse);
      codes += code, squares += code * code, products += code * w;
    }
    by.scale = (kGroup * products - codes * total) * inverse_or_zero(kGroup * squares - codes * codes);
    by.offset = (total - by.scale * codes) / kGroup;
  }
  return by;
}

// A row of each array of a `Quantized` whose block is the whole row.
struct FourBitRow {
  uint8_t* codes;
  float *scale, *offset;
  int8_t *group_scales, *group_offsets;
};

inline void round_to_four_bits(const uint16_t* bfloat16s, int64_t inputs, FourBitRow to) {
  const int64_t groups = inputs / kGroup;
  thread_local std::vector<GroupsInLanes> row;
  thread_local std::vector<Scaling> fits;
  row.clear(), fits.clear();
  float scale = 1e-30f, offset = 1e-30f;
  for (int64_t first = 0; first < groups; first += kLanes) {
    const Scaling by = fits.emplace_back(fit(row.emplace_back(bfloat16s, first, groups)));
    for (int lane = 0; lane < kLanes; ++lane) {
      scale = std::max(scale, by.scale[lane] / 127), offset = std::max(offset, std::abs(by.offset[lane]) / 127);
    }
  }
  *to.scale = scale, *to.offset = offset;
  for (int64_t first = 0, i = 0; first < groups; first += kLanes, ++i) {
    const Floats steps = nearest_whole(fits[i].scale / scale), inverse = inverse_or_zero(steps * scale);
    // What the scale loses by its rounding is shared between the two ends of the range.
    const Floats shifts = nearest_whole((fits[i].offset + (fits[i].scale - steps * scale) * kTopCode / 2) / offset);
    const Floats kept = shifts < -127 ? splat(-127) : shifts > 127 ? splat(127) : shifts;
    uint32_t quads[kQuads][kLanes];
    for (int quad = 0; quad < kQuads; ++quad) {
      Ints bytes{};
#pragma GCC unroll 4
      for (int byte = 0; byte < 4; ++byte) {
        const Floats code = nearest_code(row[i].weights[4 * quad + byte], kept * offset, inverse);
        bytes |= __builtin_convertvector(code, Ints) << 8 * byte;
      }
      std::memcpy(quads[quad], &bytes, sizeof bytes);
    }
    for (int64_t lane = 0, group = first; lane < kLanes && group < groups; ++lane, ++group) {
      to.group_scales[group] = steps[lane], to.group_offsets[group] = kept[lane];
#pragma GCC unroll 8
      for (int quad = 0; quad < kQuads; ++quad) std::memcpy(to.codes + group * kGroup + 4 * quad, &quads[quad][lane], 4);
    }
  }
}
