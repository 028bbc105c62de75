// Operations on whole rows, for which ggml's loops take one element at a time.
// These are written so that the compiler vectorises them.
#pragma once

#include <initializer_list>

#include "./vectors.h"

// Calls the function with each row of the result that is this thread's, and its
// index.
template <class Function>
void for_own_rows(Tensor *result, int thread, int threads, Function function) {
  const int64_t rows = result->ne[1];
  for (int64_t row = rows * thread / threads; row < rows * (thread + 1) / threads; row++) {
    function(reinterpret_cast<float *>(result->data) + row * result->ne[0], row);
  }
}

inline const float *floats_of(const Tensor *tensor) {
  return reinterpret_cast<const float *>(tensor->data);
}

// To within 2e-7. A NaN stays one.
inline float fast_tanh(float x) {
  constexpr float TWO_OVER_LN_2 = 2.88539008f, ROUNDER = 3 << 22;
  const float power = (x > 10 ? 10 : x < -10 ? -10 : x) * TWO_OVER_LN_2;
  const float shifted = power + ROUNDER, rest = (power - (shifted - ROUNDER)) * 0.693147181f;
  float series = 1.0f / 720;
  for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * rest + term;
  }
  const uint32_t whole_power = (read<uint32_t>(&shifted) + 127) << 23;
  return 1 - 2 / (series * read<float>(&whole_power) + 1);
}
