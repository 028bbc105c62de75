// Rows of activations, rounded to 8 bits as ggml rounds them.
#pragma once

#include <algorithm>

#include "./vectors.h"

// One row's part of a slab. K-quants take one scale for all of it, and other
// types one for each 32.
struct Activations {
  int8_t quants[SLAB];
  float scales[SLAB / 32];
  float negated_sums_of_32[SLAB / 32];  // scaled, if each has a scale
  int32_t negated_sums[SLAB / 16];      // of each 16 with one scale, else of each 32
};

// Returns the scale. A NaN or an infinity gives one that makes all of the row's
// results NaN.
inline float quantise(const float *values, int count, int8_t *quants) {
  uint32_t largest_bits = 0;
  for (int at = 0; at < count; at++) {
    largest_bits = std::max(largest_bits, read<uint32_t>(values + at) & 0x7fffffff);
  }
  const float largest = read<float>(&largest_bits), factor = largest > 1e-30f ? 127 / largest : 0;
  for (int at = 0; at < count; at += LANES) {
    const Bytes some = converted<Bytes>(rounded(read<Floats>(values + at) * factor));
    std::memcpy(quants + at, &some, LANES);
  }
  return largest / 127;
}

template <int COUNT>
inline int32_t sum_of(const int8_t *quants) {
  int16_t sum = 0;
  for (int at = 0; at < COUNT; at++) {
    sum += quants[at];
  }
  return sum;
}

// In the form that the inner loop starts from. With AVX2 that is two sums of 16 bits: of the first
// two quants in each four, and of the last two.
template <int COUNT>
inline int32_t negated_sum_of(const int8_t *quants) {
#ifdef __AVX512VNNI__
  return -sum_of<COUNT>(quants);
#else
  __m128i sums = {};
  for (int at = 0; at < COUNT; at += 16) {
    sums = _mm_sub_epi16(sums, _mm_maddubs_epi16(_mm_set1_epi8(1), read<__m128i>(quants + at)));
  }
  sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 8));
  return _mm_cvtsi128_si32(_mm_add_epi16(sums, _mm_srli_si128(sums, 4)));
#endif
}

inline void quantise_whole(const float *values, Activations *to) {
  to->scales[0] = quantise(values, SLAB, to->quants);
  for (int group = 0; group < SLAB / 16; group++) {
    to->negated_sums[group] = negated_sum_of<16>(to->quants + 16 * group);
  }
  for (int group = 0; group < SLAB / 32; group++) {
    to->negated_sums_of_32[group] = -sum_of<32>(to->quants + 32 * group);
  }
}

inline void quantise_groups(const float *values, int count, Activations *to) {
  for (int group = 0; group < count / 32; group++) {
    to->scales[group] = quantise(values + 32 * group, 32, to->quants + 32 * group);
    to->negated_sums[group] = negated_sum_of<32>(to->quants + 32 * group);
    to->negated_sums_of_32[group] = -sum_of<32>(to->quants + 32 * group) * to->scales[group];
  }
}
