// The product of one tile of packed weights with some rows.
#pragma once

#include <algorithm>

#include "./dots.h"

constexpr int MOST_ROWS = 256;  // that share one unpacking of the weights

// The rows that one matrix multiplies, and where their results go.
struct RowList {
  int count = 0;
  int64_t slab_stride;  // from a row's activations to those for its next slab
  const Activations *activations[MOST_ROWS];
  float *results[MOST_ROWS];
};

// Asks for the next slab's weights a few lines at a time, so that memory works
// while we multiply.
struct Prefetcher {
  const char *next;
  int lines;

  void some() {
    for (int line = 0; line < lines; line++, next += 64) {
      __builtin_prefetch(next, 0, 2);
    }
  }
};

template <class Format, int COUNT>
void multiply_slab(const Slab &slab, int groups, const Activations *const *rows,
                   Floats (*totals)[VECTORS], Prefetcher *prefetcher) {
  constexpr bool HAS_ONE_SCALE = Format::INPUTS == SLAB;
  Floats sums[COUNT][VECTORS] = {};
#pragma GCC unroll 1
  for (int group = 0; group < groups; group++) {
    prefetcher->some();
    Ints dots[COUNT][VECTORS];
    dot_group<Format, COUNT>(slab, rows, group, dots);
#pragma GCC unroll 8
    for (int row = 0; row < COUNT; row++) {
#pragma GCC unroll 8
      for (int v = 0; v < VECTORS; v++) {
        const Floats scale = slab.scales[group][v], dot = converted<Floats>(dots[row][v]);
        sums[row][v] += dot * (HAS_ONE_SCALE ? scale : scale * rows[row]->scales[group]);
        if constexpr (Format::HAS_MINIMUMS) {
          sums[row][v] -= slab.minimums[group][v] * rows[row]->sums_of_32[group];
        }
      }
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < COUNT; row++) {
#pragma GCC unroll 8
    for (int v = 0; v < VECTORS; v++) {
      totals[row][v] += HAS_ONE_SCALE ? sums[row][v] * rows[row]->scales[0] : sums[row][v];
    }
  }
}

// Takes ROWS rows at a time, and then the few that are left.
template <class Format, int COUNT = ROWS>
void multiply_rows(const Slab &slab, int groups, const RowList &rows, int64_t offset, int first,
                   Floats (*totals)[VECTORS], Prefetcher *prefetcher) {
  for (; first + COUNT <= rows.count; first += COUNT) {
    const Activations *own[COUNT];
    for (int row = 0; row < COUNT; row++) {
      own[row] = rows.activations[first + row] + offset;
    }
    multiply_slab<Format, COUNT>(slab, groups, own, totals + first, prefetcher);
  }
  if constexpr (COUNT > 1) {
    multiply_rows<Format, COUNT - 1>(slab, groups, rows, offset, first, totals, prefetcher);
  }
}

// Writes the results from `first_output` on. `following` is the tile that this
// thread takes next.
template <class Format>
void multiply_tile(const char *tile, const char *following, int64_t inputs, const RowList &rows,
                   int64_t first_output, int outputs) {
  constexpr int BLOCK_BYTES = TILE * Format::BYTES,
                SLAB_LINES = SLAB / Format::INPUTS * BLOCK_BYTES / 64;
  const int passes = (rows.count + ROWS - 1) / ROWS * (SLAB / Format::GROUP);
  Slab slab;
  alignas(64) Floats totals[MOST_ROWS][VECTORS];
  std::memset(totals, 0, rows.count * sizeof totals[0]);
  for (int64_t start = 0; start < inputs; start += SLAB) {
    const int count = std::min<int64_t>(SLAB, inputs - start);
    for (int block = 0; block < count / Format::INPUTS; block++, tile += BLOCK_BYTES) {
      for (int v = 0; v < VECTORS; v++) {
        Format{{tile, v}}.unpack(block, &slab);
      }
    }
    Prefetcher prefetcher{start + SLAB < inputs ? tile : following,
                          (SLAB_LINES + passes - 1) / passes};
    const int64_t offset = start / SLAB * rows.slab_stride;
    multiply_rows<Format>(slab, count / Format::GROUP, rows, offset, 0, totals, &prefetcher);
  }
  for (int row = 0; row < rows.count; row++) {
    std::memcpy(rows.results[row] + first_output, totals[row], outputs * sizeof(float));
  }
}
