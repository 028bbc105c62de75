// The inner loop, once for each instruction set: the integer dot products of
// one group of inputs, for COUNT rows by a tile of outputs. Nothing is summed
// across lanes.
#pragma once

#include "./activations.h"
#include "./formats.h"

// What the offset of the quants takes from a dot product, which starts there.
template <class Format>
inline Ints offset_of(const Activations &row, int group) {
  if constexpr (Format::OFFSET == 0) {
    return Ints{};
  }
  Ints sums = broadcast(row.negated_sums[group]);
  asm("" : "+v"(sums));  // or GCC multiplies the scalar, and needs a slower broadcast
  return sums * Format::OFFSET;
}

#ifdef __AVX512VNNI__

template <class Format, int COUNT>
[[gnu::always_inline]] inline void dot_group(const Slab &slab, const Activations *const *rows,
                                             int group, Ints (*dots)[VECTORS]) {
  constexpr int STEPS = Format::GROUP / 4;
#pragma GCC unroll 8
  for (int step = 0; step < STEPS; step++) {
    const int at = group * STEPS + step;
#pragma GCC unroll 8
    for (int row = 0; row < COUNT; row++) {
      const Ints inputs = broadcast(read<int32_t>(rows[row]->quants + 4 * at));
      const Ints offset = offset_of<Format>(*rows[row], group);
#pragma GCC unroll 8
      for (int v = 0; v < VECTORS; v++) {
        Ints dot = step ? dots[row][v] : offset;
        // With the intrinsic, GCC copies each sum to another register and back.
        asm("vpdpbusd %2, %1, %0" : "+v"(dot) : "v"(slab.quants[at][v]), "v"(inputs));
        dots[row][v] = dot;
      }
    }
  }
}

#else

// Sums of two products each, in 16 bits.
template <class Format>
inline __m256i pair_sums(Words quants, __m256i inputs) {
  if constexpr (Format::BITS < 8) {
    return _mm256_maddubs_epi16((__m256i)quants, inputs);
  }
  // Two unsigned bytes could overflow, so the offset comes off first and the
  // sign changes sides.
  const __m256i weights = (__m256i)(quants ^ BIT << 7);
  return _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights));
}

template <class Format, int COUNT>
[[gnu::always_inline]] inline void dot_group(const Slab &slab, const Activations *const *rows,
                                             int group, Ints (*dots)[VECTORS]) {
  // So many steps can be summed in 16 bits.
  constexpr int STEPS = Format::GROUP / 4, RUN = Format::BITS < 8 ? 128 >> Format::BITS : 1;
  __m256i sums[COUNT][VECTORS];
#pragma GCC unroll 8
  for (int step = 0; step < STEPS; step++) {
    const int at = group * STEPS + step;
#pragma GCC unroll 8
    for (int row = 0; row < COUNT; row++) {
      const __m256i inputs = _mm256_set1_epi32(read<int32_t>(rows[row]->quants + 4 * at));
      const Ints offset = Format::BITS < 8 ? offset_of<Format>(*rows[row], group) : Ints{};
#pragma GCC unroll 8
      for (int v = 0; v < VECTORS; v++) {
        __m256i &sum = sums[row][v];
        const __m256i pairs = pair_sums<Format>(slab.quants[at][v], inputs);
        sum = step % RUN ? _mm256_add_epi16(sum, pairs) : pairs;
        asm(""
            : "+x"(sum));  // or GCC reorders the additions, and runs out of
                           // registers
        if (step % RUN == RUN - 1) {
          const Ints before = step < RUN ? offset : dots[row][v];
          dots[row][v] = before + (Ints)_mm256_madd_epi16(sum, _mm256_set1_epi16(1));
        }
      }
    }
  }
}

#endif
