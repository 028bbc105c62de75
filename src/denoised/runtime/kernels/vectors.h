// The vectors of the instruction set that this build is for. Each lane belongs
// to one output.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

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
using Bytes = int8_t __attribute__((vector_size(LANES), aligned(1)));

template <class To, class From>
inline To converted(From values) {
  return __builtin_convertvector(values, To);
}

template <class To>
inline To read(const void *address) {
  To value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

inline Ints broadcast(int32_t value) { return value - Ints{}; }

#ifdef __AVX512VNNI__
inline Floats from_f16(Halves bits) { return _mm512_maskz_cvtph_ps(-1, (__m256i)bits); }
inline Ints rounded(Floats values) { return (Ints)_mm512_maskz_cvtps_epi32(-1, values); }
#else
inline Floats from_f16(Halves bits) { return _mm256_cvtph_ps((__m128i)bits); }
inline Ints rounded(Floats values) { return (Ints)_mm256_cvtps_epi32(values); }
#endif

// The fields of ggml_tensor that we read.
struct Tensor {
  int type;
  void *buffer;
  int64_t ne[4];
  size_t nb[4];
  int op, op_params[16], flags;
  Tensor *src[10], *view_src;
  size_t view_offs;
  char *data;
};
