// Which rows each matrix of a product multiplies. A dense matrix is one expert that every row uses.
#pragma once

#include <algorithm>

#include "./tensors.h"
#include "./vectors.h"

constexpr int MOST_ROWS = 256;  // that share one reading of the weights

struct RoutedRows {
  int64_t expert = 0;
  int count = 0;
  int64_t inputs[MOST_ROWS];
  float *results[MOST_ROWS];
};

// Calls the function with some rows of one expert at a time, until all of the result is covered.
// The product's sources are the weights, the inputs and, for experts, each token's choice of them.
template <class Function>
void for_each_expert(const Tensor *result, Function function) {
  constexpr int64_t SORTED_AT_ONCE = 1 << 13;
  const Tensor *chosen = result->src[2];
  const int64_t used = chosen ? chosen->ne[0] : 1;
  const bool shares_inputs = result->src[1]->rows() < result->rows();

  RoutedRows rows;
  for (int64_t first = 0; first < result->rows(); first += SORTED_AT_ONCE) {
    // Each has an expert in its high bits, and a row of the result in its low ones.
    uint32_t pairs[SORTED_AT_ONCE];
    const int count = std::min(SORTED_AT_ONCE, result->rows() - first);
    for (int index = 0; index < count; index++) {
      const int64_t row = first + index;
      const int expert = chosen ? read<int32_t>(chosen->row(row / used) + row % used) : 0;
      pairs[index] = expert * SORTED_AT_ONCE + index;
    }
    if (chosen) {
      std::sort(pairs, pairs + count);
    }
    for (int index = 0; index < count; index++) {
      const int64_t row = first + pairs[index] % SORTED_AT_ONCE;
      rows.expert = pairs[index] / SORTED_AT_ONCE;
      rows.inputs[rows.count] = shares_inputs ? row / used : row;
      rows.results[rows.count] = result->row(row);
      rows.count++;
      const bool is_last = index + 1 == count || pairs[index + 1] / SORTED_AT_ONCE != rows.expert;
      if (is_last || rows.count == MOST_ROWS) {
        function(rows);
        rows.count = 0;
      }
    }
  }
}

// Tiles of outputs go round the threads, and the round goes on from one expert to the next.
template <class Function>
void for_own_tiles(const Tensor *result, int64_t tiles, int thread, int threads,
                   Function function) {
  int64_t tile = thread;
  for_each_expert(result, [&](const RoutedRows &rows) {
    for (; tile < tiles; tile += threads) {
      function(rows, tile);
    }
    tile -= tiles;
  });
}
