// All that only quantised models need: their panels, and their cache of float16.
#include "layer.h"
#include "quantized_product.h"

namespace {

// Both of these write a group's weights as floats, [kGroup][kPanel].

void widen_integers(Group group, float* y) {
  for (int vector = 0; vector < 2; ++vector) {
    Codes codes;
    with_bits(group.part.bits, [&](auto bits) { codes = load_codes<bits>(group.lines(vector)); });
    for (int quad = 0; quad < kQuads; ++quad) {
      const Scaling by = group.scaling(vector, quad * group.part.group_scales / kQuads);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        const Ints code = (Ints)(codes.quads[quad] >> 8 * i & 0xff) - int32_t(group.part.zero);
        const Floats weights = __builtin_convertvector(code, Floats) * by.scale + by.offset;
        store(y + (4 * quad + i) * kPanel + vector * kLanes, weights);
      }
    }
  }
}

// With one more bit of exponent, an E4M3 number is the float16 of its value over 256.
void widen_float8s(Group group, float* y) {
  const Floats left = group.block[0].scale * 256, right = group.block[1].scale * 256;
  uint16_t halves[kGroup * kPanel];
  for (int i = 0; i < kGroup * kPanel; ++i) halves[i] = int8_t(group.data[i]) * 128 & 0xbf80;
#pragma GCC unroll 4
  for (int i = 0; i < kGroup * kPanel; i += kPanel) {
    store(y + i, load_float16s(halves + i) * left);
    store(y + i + kLanes, load_float16s(halves + i + kLanes) * right);
  }
}

// [inputs][kPanel], until this thread's next call.
const float* widened(Panel panel) {
  thread_local Scratch scratch;
  float* weights = scratch.rows(1, panel.part.inputs * kPanel).data;
  for_each_group(panel.part, panel.data, [&](int64_t index, Group group) {
    fetch<kIntoL1>(uintptr_t(group.data) + kAheadBytes, panel.part.group_bytes());
    (panel.part.is_float8 ? widen_float8s : widen_integers)(group, weights + index * kGroup * kPanel);
  });
  return weights;
}

// For FP8, and for processors with no 8-bit products. The activations are not rounded.
void multiply_widened(Rows<> x, int64_t rows, Panel panel, Rows<> y) {
  const float* weights = widened(panel);
  tiles(rows, x, weights, panel.part.inputs, y, panel.columns, weights);
}

}  // namespace

void multiply_quantized(Pool& pool, Rows<> x, int64_t rows, const QuantizedPanels& matrix, Rows<> y,
                        PanelRange range) {
  const int64_t blocks = ceil_div(rows, kMostRows), panels = std::min(matrix.panel_count, range.count);
  const auto first_row = [&](int64_t block) { return rows * block / blocks; };
#if defined(HAS_BYTE_PRODUCTS)
  const int64_t groups = matrix.inputs() / kGroup;
  thread_local std::vector<RoundedGroup> memory;
  memory.resize(std::max<size_t>(memory.size(), rows * groups));
  const bool centres = wants_centred_inputs(matrix);
  RoundedGroup* rounded = memory.data();  // [block][group][row]
  pool.for_each_row(blocks * groups, kGroup * std::clamp<int64_t>(rows, 1, kMostRows), [&](int64_t item) {
    const int64_t first = first_row(item / groups), count = first_row(item / groups + 1) - first;
    const int64_t group = item % groups;
    for (int64_t row = 0; row < count; ++row) {
      round_group(x[first + row] + group * kGroup, rounded[first * groups + group * count + row], centres);
    }
  });
#endif
  pool.for_each(blocks * panels, [&](int64_t item) {
    const int64_t first = first_row(item / panels), count = first_row(item / panels + 1) - first;
    const Panel panel = matrix.panel(range.first + item % panels);
    const Rows<> out = y.from(first, panel.column - range.first * kPanel);
#if defined(HAS_BYTE_PRODUCTS)
    if (!panel.part.is_float8) return multiply_panel(rounded + first * groups, count, panel, out, centres);
#endif
    multiply_widened(x.from(first), count, panel, out);
  });
}

void widen_column(const QuantizedPanels& matrix, int64_t column, float* y) {
  const Panel panel = matrix.panel(column / kPanel);
  const float* weights = widened(panel) + column % kPanel;
  for (int64_t i = 0; i < matrix.inputs(); ++i) y[i] = weights[i * kPanel];
}

void pack_part(Pool& pool, const Part& part, HostArrays from, char* panels) {
  const int64_t groups = part.inputs / kGroup, blocks = ceil_div(part.inputs, part.block);
  pool.for_each(part.panels(), [&](int64_t panel) {
    char* to = panels + panel * part.panel_bytes();
    // The last column also fills the padding.
    const auto column = [&](int64_t c) { return std::min(panel * kPanel + c, part.columns - 1); };
    // Entry `index` of each column, from an array of [columns][count] entries of `size` bytes.
    const auto append = [&](const char* array, int64_t index, int64_t count, int64_t size) {
      for (int c = 0; c < kPanel; ++c) {
        for (int byte = 0; byte < size; ++byte) *to++ = array[(column(c) * count + index) * size + byte];
      }
    };
    for (int64_t group = 0; group < groups; ++group) {
      if (group * kGroup % part.block == 0) {
        append(from.scales, group * kGroup / part.block, blocks, part.scale_bytes);
        if (part.has_offsets) append(from.offsets, group * kGroup / part.block, blocks, part.scale_bytes);
      }
      const int64_t each = part.group_scales;
      for (int i = 0; i < part.group_scales; ++i) append(from.group_scales, group * each + i, groups * each, 1);
      for (int i = 0; i < part.group_offsets; ++i) append(from.group_offsets, group * each + i, groups * each, 1);
      if (part.is_float8) {
        for (int i = 0; i < kGroup; ++i) append(from.codes, group * kGroup + i, part.inputs, 1);
        continue;
      }
      for (int vector = 0; vector < 2; ++vector) {
        uint32_t quads[kQuads][kLanes];
        for (int lane = 0; lane < kLanes; ++lane) {
          const char* codes = from.codes + column(vector * kLanes + lane) * part.inputs + group * kGroup;
#pragma GCC unroll 8
          for (int quad = 0; quad < kQuads; ++quad) quads[quad][lane] = load<uint32_t>(codes + 4 * quad);
        }
        with_bits(part.bits, [&](auto bits) { store_codes<bits>(to + vector * sizeof(Bits), load<Codes>(quads)); });
      }
      to += part.bits * kLineBytes;
    }
  });
}

template void attend(Pool&, const Cache<Float16s>&, const Runs&, int64_t, Rows<>, Rows<>);
template void decoder_layer(Pool&, const Layer&, const Cache<Float16s>&, const Runs&, Angles, Rows<>);
