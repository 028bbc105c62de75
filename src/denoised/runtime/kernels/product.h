// The product of one tile of packed weights with some rows.
#pragma once

#include <algorithm>

#include "./dots.h"
#include "./routing.h"

constexpr int FEW_ROWS = 2;  // for so few, unpacking the weights first does not pay

// One slab of the activations, for each row of the product.
struct SlabRows {
  const Activations *activations;
  const RoutedRows &routed;
  int groups;
  Floats (*totals)[VECTORS];
};

// Asks for the next slab's weights a few lines at a time, so that memory works
// while we multiply.
struct Prefetcher {
  const char *next;
  int64_t lines;

  void some() {
    for (int line = 0; line < lines; line++, next += 64) {
      __builtin_prefetch(next, 0, 2);
    }
  }
};

// What a K-quant's minimum is multiplied by.
template <class Format>
inline Floats negated_inputs(const Activations &row, int group) {
  if constexpr (Format::GROUP == 32) {
    return broadcast(row.negated_sums_of_32[group]);
  }
  return converted<Floats>(total_of<Format>(broadcast(row.negated_sums[group])));
}

template <class Format, int COUNT, class Slab>
[[gnu::always_inline]] inline void multiply_k_quants(const Slab &slab,
                                                     const Activations *const *rows,
                                                     Floats (*totals)[VECTORS],
                                                     Prefetcher *prefetcher) {
  constexpr int GROUPS = SLAB / Format::GROUP;
  ScaledDots scaled[COUNT][VECTORS] = {};
#pragma GCC unroll 1
  for (int first = 0; first < GROUPS; first += Slab::UNROLLED_GROUPS) {
#pragma GCC unroll 16
    for (int own = 0; own < Slab::UNROLLED_GROUPS; own++) {
      const int group = first + own;
      prefetcher->some();
#pragma GCC unroll 2
      for (int step = 0; step < Format::GROUP / 4; step += STEPS_A_SUM<Format>) {
        GroupDots dots[COUNT][VECTORS];
        dot_group<Format, COUNT>(slab, rows, group, step, dots);
        for_each_pair<COUNT, VECTORS>([&](int row, int v) {
          scaled[row][v] =
              add_scaled<Format>(scaled[row][v], dots[row][v], slab.group_scale(group, v));
        });
      }
    }
  }
  Floats sums[COUNT][VECTORS];
  for_each_pair<COUNT, VECTORS>(
      [&](int row, int v) { sums[row][v] = converted<Floats>(scaled[row][v]) * slab.scale(0, v); });
  if constexpr (Format::HAS_MINIMUMS) {
#pragma GCC unroll 8
    for (int group = 0; group < GROUPS; group++) {
      for_each_pair<COUNT, VECTORS>([&](int row, int v) {
        const Floats inputs = negated_inputs<Format>(*rows[row], group);
        sums[row][v] = multiply_add(slab.minimum(group, v), inputs, sums[row][v]);
      });
    }
  }
  for_each_pair<COUNT, VECTORS>([&](int row, int v) {
    totals[row][v] = multiply_add(sums[row][v], broadcast(rows[row]->scales[0]), totals[row][v]);
  });
}

template <class Format, int COUNT, class Slab>
[[gnu::always_inline]] inline void multiply_small_blocks(const Slab &slab, int groups,
                                                         const Activations *const *rows,
                                                         Floats (*totals)[VECTORS],
                                                         Prefetcher *prefetcher) {
  Floats sums[COUNT][VECTORS] = {};
#pragma GCC unroll 1
  for (int group = 0; group < groups; group++) {
    prefetcher->some();
    GroupDots dots[COUNT][VECTORS];
    dot_group<Format, COUNT>(slab, rows, group, 0, dots);
    for_each_pair<COUNT, VECTORS>([&](int row, int v) {
      const Floats dot = converted<Floats>(total_of<Format>(dots[row][v]));
      const Floats scale = slab.scale(group, v) * rows[row]->scales[group];
      sums[row][v] = multiply_add(dot, scale, sums[row][v]);
      if constexpr (Format::HAS_MINIMUMS) {
        const Floats inputs = broadcast(rows[row]->negated_sums_of_32[group]);
        sums[row][v] = multiply_add(slab.minimum(group, v), inputs, sums[row][v]);
      }
    });
  }
  for_each_pair<COUNT, VECTORS>([&](int row, int v) { totals[row][v] += sums[row][v]; });
}

// Adds one slab's products to the totals of COUNT rows, from `first` on.
template <class Format, int COUNT, class Slab>
[[gnu::flatten, gnu::noinline]] void multiply_slab(const Slab &slab, const SlabRows &rows,
                                                   int first, Prefetcher *prefetcher) {
  // These copies can stay in registers.
  Prefetcher ahead = *prefetcher;
  const Activations *own[COUNT];
  for (int row = 0; row < COUNT; row++) {
    own[row] = rows.activations + rows.routed.inputs[first + row];
  }
  if constexpr (Format::IS_K_QUANT) {
    multiply_k_quants<Format, COUNT>(slab, own, rows.totals + first, &ahead);
  } else {
    multiply_small_blocks<Format, COUNT>(slab, rows.groups, own, rows.totals + first, &ahead);
  }
  *prefetcher = ahead;
}

// Takes COUNT rows at a time, and then the few that are left.
template <class Format, int COUNT, class Slab>
void multiply_rows(const Slab &slab, const SlabRows &rows, int first, Prefetcher *prefetcher) {
  for (; first + COUNT <= rows.routed.count; first += COUNT) {
    multiply_slab<Format, COUNT>(slab, rows, first, prefetcher);
  }
  if constexpr (COUNT > 1) {
    multiply_rows<Format, COUNT - 1>(slab, rows, first, prefetcher);
  }
}

// The result's sources are the packed weights and the quantised rows. This thread's next tile is
// `stride` further on.
template <class Format>
void multiply_tile(const Tensor *result, const RoutedRows &routed, int64_t tile, int stride) {
  constexpr int BLOCK_BYTES = TILE * Format::BYTES;
  constexpr int SLAB_LINES = SLAB / Format::INPUTS * BLOCK_BYTES / 64;
  const Tensor *matrix = result->src[0];
  const Tensor *quantised = result->src[1];
  const int64_t inputs = matrix->ne[0];
  const char *weights = matrix->data + routed.expert * matrix->nb[2] + tile * TILE * matrix->nb[1];
  const char *next_tile = weights + stride * TILE * matrix->nb[1];
  const int passes = count_of(routed.count, ROWS) * (SLAB / Format::GROUP);

  UnpackedSlab<Format> unpacked;
  alignas(64) Floats totals[MOST_ROWS][VECTORS];
  std::memset(totals, 0, routed.count * sizeof totals[0]);
  const auto *activations = reinterpret_cast<const Activations *>(quantised->data);
  for (int64_t start = 0; start < inputs; start += SLAB, activations += quantised->rows()) {
    const int count = std::min<int64_t>(SLAB, inputs - start);
    const SlabRows rows{activations, routed, count / Format::GROUP, totals};
    const PackedSlab<Format> packed{weights};
    weights += count / Format::INPUTS * BLOCK_BYTES;
    Prefetcher prefetcher{start + SLAB < inputs ? weights : next_tile,
                          count_of(SLAB_LINES, passes)};
    if (routed.count <= FEW_ROWS) {
      multiply_rows<Format, FEW_ROWS>(packed, rows, 0, &prefetcher);
    } else {
      unpacked.fill(packed, rows.groups);
      multiply_rows<Format, ROWS>(unpacked, rows, 0, &prefetcher);
    }
  }
  const int outputs = std::min<int64_t>(TILE, result->ne[0] - tile * TILE);
  for (int row = 0; row < routed.count; row++) {
    std::memcpy(routed.results[row] + tile * TILE, totals[row], outputs * sizeof(float));
  }
}
