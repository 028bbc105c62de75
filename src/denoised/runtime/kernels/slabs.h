// SLAB inputs of a tile of weights, as the inner loop reads them.
#pragma once

#include "./formats.h"

// A group's scale, in the form that this instruction set multiplies by.
#ifdef __AVX512VNNI__
using GroupScale = Floats;
inline GroupScale as_group_scale(Ints scale) { return converted<Floats>(scale); }
#else
using GroupScale = Words;  // the same 16 bits twice
inline GroupScale as_group_scale(Ints scale) {
  return ((Words)scale & 0xffff) | (Words)scale << 16;
}
#endif

// Reads the packed weights where they are, which is fastest if they are read only once.
template <class Format>
struct PackedSlab {
  static constexpr int GROUPS_A_BLOCK = Format::INPUTS / Format::GROUP;
  // A K-quant's layout differs from group to group, so its loop must be unrolled.
  static constexpr int UNROLLED_GROUPS = GROUPS_A_BLOCK;

  Format block(int group, int v) const {
    return {{data + group / GROUPS_A_BLOCK * TILE * Format::BYTES, v}};
  }

  Words quants(int group, int step, int v) const { return block(group, v).quants(group, step); }
  Floats scale(int group, int v) const { return block(group, v).scale(); }
  Floats minimum(int group, int v) const { return block(group, v).minimum(group); }

  GroupScale group_scale(int group, int v) const {
    return as_group_scale(block(group, v).group_scale(group));
  }

  const char *data;
};

// Unpacked once, it stays in the L1 cache while all the rows pass.
template <class Format>
class alignas(64) UnpackedSlab {
 public:
  static constexpr int UNROLLED_GROUPS = 1;

  void fill(PackedSlab<Format> packed, int groups) {
    const int blocks = Format::IS_K_QUANT ? 1 : groups;
    for (int block = 0; block < blocks; block++) {
      for (int v = 0; v < VECTORS; v++) {
        scales_[block][v] = packed.scale(block, v);
#pragma GCC unroll 16
        for (int group = 0; group < packed.GROUPS_A_BLOCK; group++) {
          fill_group(packed, block + group, v);
        }
      }
    }
  }

  Words quants(int group, int step, int v) const { return quants_[group][step][v]; }
  Floats scale(int group, int v) const { return scales_[group][v]; }
  Floats minimum(int group, int v) const { return minimums_[group][v]; }
  GroupScale group_scale(int group, int v) const { return group_scales_[group][v]; }

 private:
  static constexpr int GROUPS = SLAB / Format::GROUP, STEPS = Format::GROUP / 4;

  [[gnu::always_inline]] void fill_group(PackedSlab<Format> packed, int group, int v) {
#pragma GCC unroll 8
    for (int step = 0; step < STEPS; step++) {
      quants_[group][step][v] = packed.quants(group, step, v);
    }
    if constexpr (Format::IS_K_QUANT) {
      group_scales_[group][v] = packed.group_scale(group, v);
    }
    if constexpr (Format::HAS_MINIMUMS) {
      minimums_[group][v] = packed.minimum(group, v);
    }
  }

  Words quants_[GROUPS][STEPS][VECTORS];
  Floats scales_[GROUPS][VECTORS];
  Floats minimums_[GROUPS][VECTORS];
  GroupScale group_scales_[GROUPS][VECTORS];
};
