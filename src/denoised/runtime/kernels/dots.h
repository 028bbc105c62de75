// The inner loop, once for each instruction set: the integer dot products of one group of inputs,
// for COUNT rows by a tile of outputs. Nothing is summed across lanes.
#pragma once

#include <type_traits>

#include "./activations.h"
#include "./slabs.h"

#ifdef __AVX512VNNI__

using GroupDots = Ints;
using ScaledDots = Floats;

template <class Format>
constexpr int STEPS_A_SUM = Format::GROUP / 4;

template <class Format>
inline ScaledDots add_scaled(ScaledDots sum, GroupDots dots, GroupScale scale) {
  return multiply_add(converted<Floats>(dots), scale, sum);
}

// What the offset of the quants takes from a dot product, which starts there.
template <class Format>
inline Ints offset_of(const Activations &row, int group) {
  if constexpr (Format::OFFSET == 0) {
    return Ints{};
  }
  constexpr bool HAS_TWO_SUMS = Format::IS_K_QUANT && Format::GROUP == 32;
  const int32_t *stored = row.negated_sums;
  Ints sums = broadcast(HAS_TWO_SUMS ? stored[2 * group] + stored[2 * group + 1] : stored[group]);
  asm("" : "+v"(sums));  // or GCC multiplies the scalar, and needs a slower broadcast
  return sums * Format::OFFSET;
}

template <class Format>
[[gnu::always_inline]] inline GroupDots add_step(GroupDots dots, Words quants, Ints inputs) {
  // With the intrinsic, GCC copies each sum to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(dots) : "v"(quants), "v"(inputs));
  return dots;
}

template <class Format>
inline Ints total_of(GroupDots dots) {
  return dots;
}

#else

// Each lane has two sums of 16 bits: of the first two inputs in each four, and of the last two.
// They may wrap on the way, but with the offset taken off, a group's final sums fit. Those of
// 8 bits would not, so they widen at each step. Nor would Q5_K's, which has no offset, so it sums
// half a group.
using GroupDots = Ints;
using ScaledDots = Ints;

template <class Format>
constexpr int STEPS_A_SUM = std::is_same_v<Format, Q5_K> ? 4 : Format::GROUP / 4;

inline Ints pair_products(Ints a, Ints b) {
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

template <class Format>
inline ScaledDots add_scaled(ScaledDots sum, GroupDots dots, GroupScale scale) {
  return sum + (Format::BITS < 8 ? pair_products(dots, (Ints)scale) : dots * ((Ints)scale >> 16));
}

template <class Format>
inline Ints offset_of(const Activations &row, int group) {
  if constexpr (Format::OFFSET == 0 || Format::BITS == 8) {
    return Ints{};
  }
  return (Ints)_mm256_slli_epi16((__m256i)broadcast(row.negated_sums[group]), Format::BITS - 1);
}

template <class Format>
[[gnu::always_inline]] inline GroupDots add_step(GroupDots dots, Words quants, Ints inputs) {
  if constexpr (Format::BITS < 8) {
    const __m256i pairs = _mm256_maddubs_epi16((__m256i)quants, (__m256i)inputs);
    dots = (Ints)_mm256_add_epi16((__m256i)dots, pairs);
  } else {
    const __m256i weights = (__m256i)(quants ^ BIT << 7);
    const __m256i signed_inputs = _mm256_sign_epi8((__m256i)inputs, weights);
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), signed_inputs);
    dots += pair_products((Ints)pairs, broadcast(0x00010001));
  }
  asm("" : "+x"(dots));  // or GCC reorders the additions, and runs out of registers
  return dots;
}

template <class Format>
inline Ints total_of(GroupDots dots) {
  return Format::BITS < 8 ? pair_products(dots, broadcast(0x00010001)) : dots;
}

#endif

// A step is four inputs. This takes STEPS_A_SUM of them.
template <class Format, int COUNT, class Slab>
[[gnu::always_inline]] inline void dot_group(const Slab &slab, const Activations *const *rows,
                                             int64_t group, int first_step,
                                             GroupDots (*dots)[VECTORS]) {
  constexpr int STEPS = Format::GROUP / 4;
#pragma GCC unroll 8
  for (int step = first_step; step < first_step + STEPS_A_SUM<Format>; step++) {
#pragma GCC unroll 8
    for (int row = 0; row < COUNT; row++) {
      const Ints inputs = broadcast(read<int32_t>(rows[row]->quants + 4 * (group * STEPS + step)));
      const Ints offset = offset_of<Format>(*rows[row], group);
#pragma GCC unroll 8
      for (int v = 0; v < VECTORS; v++) {
        const GroupDots before = step > first_step ? dots[row][v] : offset;
        dots[row][v] = add_step<Format>(before, slab.quants(group, step, v), inputs);
      }
    }
  }
}
