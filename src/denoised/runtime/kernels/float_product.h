// Products with weights that are not quantised, such as a router's. They are read where they lie.
//
// ggml picks among several loops by the number of rows, and each rounds in its own way. Here a lane
// sums the same inputs in the same order, whatever rows are beside its own.
#pragma once

#include <algorithm>

#include "./routing.h"

struct F32 {
  static constexpr int TYPE = 0, BYTES = 4;
  static Floats load(const char *address) { return read<Floats>(address); }
};

struct F16 {
  static constexpr int TYPE = 1, BYTES = 2;
  static Floats load(const char *address) { return from_f16(read<Halves>(address)); }
};

struct BF16 {
  static constexpr int TYPE = 30, BYTES = 2;
  static Floats load(const char *address) { return from_bf16(read<Halves>(address)); }
};

// Calls the function with a value of the format for this ggml type, if it is one of these.
template <class Function>
bool with_float_format(int type, Function function) {
  return with_one_of(type, function, F32{}, F16{}, BF16{});
}

// The inner loop multiplies ROWS rows by FLOAT_OUTPUTS outputs. So many inputs of those rows stay
// in the L1 cache, while a tile's outputs pass.
constexpr int FLOAT_OUTPUTS = LANES == 16 ? 4 : 3, FLOAT_TILE = 12, FLOAT_INPUTS = 1024;

template <class Format, int COUNT>
[[gnu::always_inline]] inline void add_float_products(const char *const *weights,
                                                      const float *const *rows, int64_t first,
                                                      int64_t end, Floats (*totals)[COUNT]) {
  Floats sums[FLOAT_OUTPUTS][COUNT];
  for_each_pair<FLOAT_OUTPUTS, COUNT>(
      [&](int output, int row) { sums[output][row] = totals[output][row]; });
  for (int64_t at = first; at < end; at += LANES) {
    for_each_pair<COUNT, FLOAT_OUTPUTS>([&](int row, int output) {
      const Floats some = Format::load(weights[output] + at * Format::BYTES);
      sums[output][row] = multiply_add(some, read<Floats>(rows[row] + at), sums[output][row]);
    });
  }
  for_each_pair<FLOAT_OUTPUTS, COUNT>(
      [&](int output, int row) { totals[output][row] = sums[output][row]; });
}

// Takes COUNT rows at a time, and then the few that are left.
template <class Format, int COUNT = ROWS>
void multiply_float_tile(const Tensor *result, const RoutedRows &rows, int first_row,
                         int64_t tile) {
  const Tensor *matrix = result->src[0];
  const int64_t inputs = matrix->ne[0];
  const int64_t first_output = tile * FLOAT_TILE;
  const int outputs = std::min<int64_t>(FLOAT_TILE, matrix->ne[1] - first_output);
  const char *weights[FLOAT_TILE];
  for (int output = 0; output < FLOAT_TILE; output++) {
    const int64_t row = first_output + std::min(output, outputs - 1);  // padding repeats the last
    weights[output] = matrix->data + rows.expert * matrix->nb[2] + row * matrix->nb[1];
  }

  for (; first_row + COUNT <= rows.count; first_row += COUNT) {
    const float *own[COUNT];
    for (int row = 0; row < COUNT; row++) {
      own[row] = result->src[1]->row(rows.inputs[first_row + row]);
    }
    Floats totals[FLOAT_TILE][COUNT] = {};
    for (int64_t first = 0; first < inputs; first += FLOAT_INPUTS) {
      const int64_t end = std::min(first + FLOAT_INPUTS, inputs);
      for (int output = 0; output < FLOAT_TILE; output += FLOAT_OUTPUTS) {
        add_float_products<Format, COUNT>(weights + output, own, first, end, totals + output);
      }
    }
    for (int row = 0; row < COUNT; row++) {
      for (int output = 0; output < outputs; output++) {
        rows.results[first_row + row][first_output + output] = sum_of(totals[output][row]);
      }
    }
  }
  if constexpr (COUNT > 1) {
    if (first_row < rows.count) {
      multiply_float_tile<Format, COUNT - 1>(result, rows, first_row, tile);
    }
  }
}
