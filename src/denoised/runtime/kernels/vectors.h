// The vectors of the instruction set that this build is for. Each lane belongs
// to one output.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>
#include <initializer_list>

#ifdef __AVX512VNNI__
constexpr int LANES = 16;
#else
constexpr int LANES = 8;
#endif

// The inner loop multiplies ROWS rows by a tile of TILE outputs.
constexpr int ROWS = 4, VECTORS = 2, TILE = LANES * VECTORS;
// So many inputs of a tile are unpacked at once. They stay in the L1 cache
// while all rows pass.
constexpr int SLAB = 256;

using Words = uint32_t __attribute__((vector_size(4 * LANES), aligned(4)));
using Ints = int32_t __attribute__((vector_size(4 * LANES), aligned(4)));
using Floats = float __attribute__((vector_size(4 * LANES), aligned(4)));
using Halves = uint16_t __attribute__((vector_size(2 * LANES), aligned(2)));
using Shorts = int16_t __attribute__((vector_size(2 * LANES), aligned(2)));
using Bytes = int8_t __attribute__((vector_size(LANES), aligned(1)));

template <class To, class From>
inline To converted(From values) {
  return __builtin_convertvector(values, To);
}

// With memcpy, GCC moves a vector in halves through the stack, which stalls the next load.
template <class Value>
struct [[gnu::packed]] Unaligned {
  Value value;
};

template <class To>
inline To read(const void *address) {
  return static_cast<const Unaligned<To> *>(address)->value;
}

template <class From>
inline void write(void *address, From value) {
  static_cast<Unaligned<From> *>(address)->value = value;
}

inline Ints broadcast(int32_t value) { return value - Ints{}; }
inline Floats broadcast(float value) { return value - Floats{}; }

// The build fuses nothing by itself. Otherwise two copies of one loop could round differently, and
// a row's result would depend on which of them computed it.
#ifdef __AVX512VNNI__
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats from_f16(Halves bits) { return _mm512_maskz_cvtph_ps(-1, (__m256i)bits); }
inline Floats from_bf16(Halves bits) {
  return (Floats)((Words)_mm512_maskz_cvtepu16_epi32(-1, (__m256i)bits) << 16);
}
inline Ints rounded(Floats values) { return (Ints)_mm512_maskz_cvtps_epi32(-1, values); }
inline Words looked_up(__m128i table, Words bytes) {
  return (Words)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(-1, table), (__m512i)bytes);
}
inline Ints lane_numbers() { return Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}; }
#else
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats from_f16(Halves bits) { return _mm256_cvtph_ps((__m128i)bits); }
inline Floats from_bf16(Halves bits) {
  return (Floats)((Words)_mm256_cvtepu16_epi32((__m128i)bits) << 16);
}
inline Ints rounded(Floats values) { return (Ints)_mm256_cvtps_epi32(values); }
inline Words looked_up(__m128i table, Words bytes) {
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), (__m256i)bytes);
}
inline Ints lane_numbers() { return Ints{0, 1, 2, 3, 4, 5, 6, 7}; }
#endif

// A NaN in `values` stays one.
inline Floats at_least(Floats values, Floats least) { return values < least ? least : values; }
inline Floats at_most(Floats values, Floats most) { return most < values ? most : values; }

// Calls the function with each pair of indices, unrolled, so that arrays can stay in registers.
template <int OUTER, int INNER, class Function>
[[gnu::always_inline]] inline void for_each_pair(Function function) {
#pragma GCC unroll 8
  for (int outer = 0; outer < OUTER; outer++) {
#pragma GCC unroll 8
    for (int inner = 0; inner < INNER; inner++) {
      function(outer, inner);
    }
  }
}

// Combines all the lanes into one number, by halves.
template <int HALF = LANES / 2, class Combine>
[[gnu::always_inline]] inline float across_lanes(Floats values, Combine combine) {
  if constexpr (HALF == 0) {
    return values[0];
  } else {
    Floats others;
#pragma GCC unroll 16
    for (int lane = 0; lane < LANES; lane++) {
      others[lane] = values[lane ^ HALF];
    }
    return across_lanes<HALF / 2>(combine(values, others), combine);
  }
}

inline float sum_of(Floats values) {
  return across_lanes(values, [](Floats a, Floats b) { return a + b; });
}

inline float largest_of(Floats values) { return across_lanes(values, at_least); }

// Two to the power of each lane, which must lie within 126 of zero. It is exact for whole numbers,
// and otherwise right to 3e-7. A NaN stays one.
inline Floats exp2_of(Floats powers) {
  // Adding this leaves the nearest whole number, with a float's bias, in the lowest bits.
  constexpr float ROUNDER = (3 << 22) + 127;
  const Floats shifted = powers + ROUNDER;
  const Floats rest = powers - (shifted - ROUNDER);
  Floats series = broadcast(1.3264722e-3f);
  for (const float term : {9.6715129e-3f, 5.5507337e-2f, 0.24022242f, 0.69314698f, 1.0f}) {
    series = multiply_add(series, rest, broadcast(term));
  }
  return series * (Floats)((Words)shifted << 23);
}
