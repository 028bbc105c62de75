// What Python calls, and the operations that ggml runs on its own threads. It
// is compiled once for each instruction set.
#ifndef _WIN32
#include <sys/mman.h>
#endif

#include <algorithm>

#include "./attention/operations.h"
#include "./float_product.h"
#include "./product.h"
#include "./rows.h"

#ifdef _WIN32
#define EXPORT extern "C" [[gnu::dllexport]]
#else
#define EXPORT extern "C" [[gnu::visibility("default")]]
#endif

namespace {

// The result holds the first slab of every row, then the second, and so on.
template <bool WHOLE>
void quantise_rows(Tensor *result, int thread, int threads) {
  const Tensor *source = result->src[0];
  const int64_t inputs = source->ne[0], rows = source->rows();
  for_own_share(rows, thread, threads, [&](int64_t row) {
    const float *values = source->row(row);
    auto *to = reinterpret_cast<Activations *>(result->data) + row;
    for (int64_t start = 0; start < inputs; start += SLAB, to += rows) {
      WHOLE ? quantise_whole(values + start, to)
            : quantise_groups(values + start, std::min<int64_t>(SLAB, inputs - start), to);
    }
  });
}

Step step_of(const Tensor *table, const Tensor *partials, const void *layer, int threads) {
  return {*static_cast<const Layer *>(layer), rows_of(table), table->ne[1], partials->ne[1],
          threads};
}

}  // namespace

// The only function that may be called on a processor without this build's
// instructions.
EXPORT [[gnu::target("arch=x86-64")]] bool is_supported() {
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512vnni") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  return LANES == 16 ? has_avx512 : has_avx2;
}

EXPORT int tile_outputs() { return TILE; }

EXPORT int64_t activation_bytes(int64_t inputs) {
  return count_of(inputs, SLAB) * sizeof(Activations);
}

// Returns how many of a row's inputs share a scale for this type of weights, or
// 0 if we lack it.
EXPORT int block_inputs(int type) {
  int inputs = 0;
  with_format(type, [&](auto format) { inputs = format.INPUTS; });
  return inputs;
}

// Packs one of several parts of a matrix. The packed one's outputs are rounded
// up to whole tiles.
EXPORT void pack(Tensor *packed, const char *source, int64_t outputs, int part, int parts) {
  const int64_t row_bytes = packed->nb[1], tile_bytes = TILE * row_bytes;
  const int64_t tiles = packed->ne[1] / TILE, total = tiles * packed->ne[2];
  const int64_t first = total * part / parts, last = total * (part + 1) / parts;
#ifdef MADV_HUGEPAGE  // it takes fewer faults now, and fewer misses in the TLB
                      // at each step
  const uintptr_t start = reinterpret_cast<uintptr_t>(packed->data + first * tile_bytes);
  madvise(reinterpret_cast<void *>(start & ~uintptr_t{4095}), (last - first) * tile_bytes,
          MADV_HUGEPAGE);
#endif
  with_format(packed->type, [&](auto format) {
    for (int64_t tile = first; tile < last; tile++) {
      for (int64_t at = 0; at < row_bytes; at += format.BYTES) {
        for (int output = 0; output < TILE; output++) {
          // Padding repeats the last output.
          const int64_t row =
              tile / tiles * outputs + std::min(tile % tiles * TILE + output, outputs - 1);
          format.pack(source + row * row_bytes + at, output,
                      packed->data + tile * tile_bytes + at * TILE);
        }
      }
    }
  });
}

EXPORT void quantise_by_256(Tensor *result, int thread, int threads, void *) {
  quantise_rows<true>(result, thread, threads);
}

EXPORT void quantise_by_32(Tensor *result, int thread, int threads, void *) {
  quantise_rows<false>(result, thread, threads);
}

// Its sources are packed weights, quantised rows and, for experts, each row's choice of them.
EXPORT void product(Tensor *result, int thread, int threads, void *) {
  with_format(result->src[0]->type, [&](auto format) {
    const int64_t tiles = result->src[0]->ne[1] / TILE;
    for_own_tiles(result, tiles, thread, threads, [&](const RoutedRows &rows, int64_t tile) {
      multiply_tile<decltype(format)>(result, rows, tile, threads);
    });
  });
}

EXPORT bool has_float_product(int type, int64_t inputs) {
  return inputs % LANES == 0 && with_float_format(type, [](auto) {});
}

// Its sources are weights, rows and, for experts, each row's choice of them.
EXPORT void float_product(Tensor *result, int thread, int threads, void *) {
  with_float_format(result->src[0]->type, [&](auto format) {
    const int64_t tiles = count_of(result->ne[0], FLOAT_TILE);
    for_own_tiles(result, tiles, thread, threads, [&](const RoutedRows &rows, int64_t tile) {
      multiply_float_tile<decltype(format)>(result, rows, 0, tile);
    });
  });
}

// Its sources are rows and, if wanted, a weight for each column.
EXPORT void rms_norm(Tensor *result, int thread, int threads, const float *epsilon) {
  const int64_t width = result->ne[0];
  const Tensor *weights = result->src[1];
  for_own_rows(result, thread, threads, [&](float *to, int64_t row) {
    const float *from = result->src[0]->row(row);
    const float squares = sum_row(from, width, [](Floats x) { return x * x; });
    const float factor = 1 / std::sqrt(squares / width + *epsilon);
    if (weights) {
      const auto weighted = [=](Floats x, Floats weight) { return x * factor * weight; };
      map_row(to, width, weighted, from, weights->row(0));
    } else {
      map_row(to, width, [=](Floats x) { return x * factor; }, from);
    }
  });
}

// Its sources are the gates, and what they multiply.
EXPORT void geglu(Tensor *result, int thread, int threads, void *) {
  for_own_rows(result, thread, threads, [&](float *to, int64_t row) {
    const auto gated = [](Floats gate, Floats x) { return gelu_of(gate) * x; };
    map_row(to, result->ne[0], gated, result->src[0]->row(row), result->src[1]->row(row));
  });
}

EXPORT void soft_cap(Tensor *result, int thread, int threads, const float *cap) {
  const auto capped = [cap = *cap](Floats x) { return cap * tanh_of(x * (1 / cap)); };
  for_own_rows(result, thread, threads, [&](float *to, int64_t row) {
    map_row(to, result->ne[0], capped, result->src[0]->row(row));
  });
}

EXPORT void sum_rows(Tensor *result, int thread, int threads, void *) {
  const Tensor *source = result->src[0];
  for_own_rows(result, thread, threads, [&](float *to, int64_t row) {
    *to = sum_row(source->row(row), source->ne[0], [](Floats x) { return x; });
  });
}

// Its sources are rows, a factor for each or for each matrix of them, and a value to subtract from
// each first.
EXPORT void scale_rows(Tensor *result, int thread, int threads, void *) {
  const int64_t rows_a_factor = result->rows() / result->src[1]->rows();
  for_own_rows(result, thread, threads, [&](float *to, int64_t row) {
    const float factor = *result->src[1]->row(row / rows_a_factor);
    const float origin = *result->src[2]->row(row);
    const auto scaled = [=](Floats x) { return (x - origin) * factor; };
    map_row(to, result->ne[0], scaled, result->src[0]->row(row));
  });
}

// Its sources are several parts for each row, and their shares.
EXPORT void weighted_sum(Tensor *result, int thread, int threads, void *) {
  const int64_t width = result->ne[0];
  const int64_t count = result->src[0]->ne[1];
  for_own_rows(result, thread, threads, [&](float *to, int64_t row) {
    std::fill_n(to, width, 0);
    for (int64_t part = row * count; part < (row + 1) * count; part++) {
      const Floats share = broadcast(*result->src[1]->row(part));
      const auto added = [=](Floats x, Floats sum) { return multiply_add(x, share, sum); };
      map_row(to, width, added, result->src[0]->row(part), to);
    }
  });
}

// Returns the bytes that a head of this size takes for each position, or 0 if it is too large.
EXPORT int packed_head_bytes(int size) { return size <= LARGEST_HEAD ? head_bytes(size) : 0; }

EXPORT int partial_bytes(int head_size) { return Partial::bytes(padded_head(head_size)); }

EXPORT int span_keys() { return SPAN_KEYS; }

// Its sources are the table of rows, the keys and the values. It writes to the rows' caches.
EXPORT void store_keys_and_values(Tensor *result, int thread, int threads, Layer *layer) {
  store_rows(*layer, result->src[1], result->src[2], rows_of(result->src[0]), thread, threads);
  if (thread == 0) {
    layer->next_piece = 0;
  }
}

// Its sources are the table of rows and the queries. It gives their partial results.
EXPORT void attend(Tensor *result, int, int threads, Layer *layer) {
  const Step step = step_of(result->src[0], result, layer, threads);
  attend_pieces(step, &layer->next_piece, result->src[1], result);
}

// Its sources are the table of rows and the partial results.
EXPORT void combine(Tensor *result, int thread, int threads, Layer *layer) {
  const Step step = step_of(result->src[0], result->src[1], layer, threads);
  combine_partials(step, result->src[1], result, thread);
}

// Returns how many pieces of work `attend` would make, and writes how many products of a query and
// a key the largest of them has.
EXPORT int count_pieces(const Layer *layer, const Row *rows, int row_count, int partial_count,
                        int threads, int64_t *largest) {
  int count = 0;
  *largest = 0;
  const Step step{*layer, rows, row_count, partial_count, threads};
  step.for_each_piece([&](const Sequence &, const Piece &piece) {
    const int64_t keys = (piece.end_span - piece.first_span) * SPAN_KEYS;
    *largest = std::max(*largest, (piece.end_query - piece.first_query) * keys);
    count++;
  });
  return count;
}
