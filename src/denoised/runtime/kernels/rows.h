// Operations on whole rows, for which ggml's loops take one element at a time.
#pragma once

#include <algorithm>
#include <cmath>

#include "./tensors.h"
#include "./vectors.h"

// Calls the function with each row of the result that is this thread's, and its index.
template <class Function>
void for_own_rows(Tensor *result, int thread, int threads, Function function) {
  for_own_share(result->rows(), thread, threads,
                [&](int64_t row) { function(result->row(row), row); });
}

// The last few numbers of a row, followed by zeros.
inline Floats read_some(const float *from, int count) {
  float padded[LANES] = {};
  std::copy_n(from, count, padded);
  return read<Floats>(padded);
}

// Writes the function of the sources, a vector at a time.
template <class Function, class... Source>
inline void map_row(float *to, int64_t width, Function function, const Source *...sources) {
  int64_t at = 0;
  for (; at + LANES <= width; at += LANES) {
    write(to + at, function(read<Floats>(sources + at)...));
  }
  if (at < width) {
    const Floats last = function(read_some(sources + at, width - at)...);
    std::memcpy(to + at, &last, (width - at) * sizeof(float));
  }
}

// Sums the function of a row's numbers. The function of zero must be zero.
template <class Function>
inline float sum_row(const float *from, int64_t width, Function function) {
  Floats even = {};
  Floats odd = {};
  int64_t at = 0;
  for (; at + 2 * LANES <= width; at += 2 * LANES) {
    even += function(read<Floats>(from + at));
    odd += function(read<Floats>(from + at + LANES));
  }
  for (; at < width; at += LANES) {
    even += function(read_some(from + at, std::min<int64_t>(LANES, width - at)));
  }
  return sum_of(even + odd);
}

// To within 3e-7. A NaN stays one.
inline Floats tanh_of(Floats x) {
  constexpr float TWO_OVER_LN_2 = 2.88539008f;
  const Floats limited = at_most(at_least(x, broadcast(-10.0f)), broadcast(10.0f));
  return 1 - 2 / (exp2_of(limited * TWO_OVER_LN_2) + 1);
}

// The approximation by tanh, which the models were trained with.
inline Floats gelu_of(Floats x) {
  constexpr float ROOT_OF_2_OVER_PI = 0.797884561f;
  return 0.5f * x * (1 + tanh_of(ROOT_OF_2_OVER_PI * x * (1 + 0.044715f * x * x)));
}
