// What Python calls, and the operations that ggml runs on its own threads. It
// is compiled once for each instruction set.
#include <sys/mman.h>

#include <algorithm>

#include "./product.h"
#include "./rows.h"

#define EXPORT extern "C" [[gnu::visibility("default")]]

namespace {

int64_t count_of(int64_t total, int64_t unit) { return (total + unit - 1) / unit; }

template <class Format>
void multiply(Tensor *result, int thread, int threads) {
  const Tensor *weights = result->src[0], *inputs = result->src[1], *chosen = result->src[2];
  const int64_t tiles = weights->ne[1] / TILE, tile_bytes = TILE * weights->nb[1];
  RowList rows;
  rows.slab_stride = inputs->ne[1] * inputs->ne[2];

  // Tiles go round the threads, and the round goes on from one expert to the
  // next.
  int64_t turn = thread;
  const auto flush = [&](int64_t expert) {
    for (; rows.count && turn < tiles; turn += threads) {
      const char *tile = weights->data + (expert * tiles + turn) * tile_bytes;
      const int outputs = std::min<int64_t>(TILE, result->ne[0] - turn * TILE);
      multiply_tile<Format>(tile, tile + threads * tile_bytes, weights->ne[0], rows, turn * TILE,
                            outputs);
    }
    turn -= rows.count ? tiles : 0;
    rows.count = 0;
  };

  // A dense matrix is one expert that every row uses.
  const int64_t used = chosen ? chosen->ne[0] : 1, tokens = result->ne[1] * result->ne[2] / used;
  for (int64_t expert = 0; expert < weights->ne[2]; expert++) {
    for (int64_t token = 0; token < tokens; token++) {
      for (int64_t rank = 0; rank < used; rank++) {
        if (chosen && read<int32_t>(chosen->data + token * chosen->nb[1] + 4 * rank) != expert) {
          continue;
        }
        const int64_t row = token * used + rank, input = rows.slab_stride == tokens ? token : row;
        rows.activations[rows.count] = reinterpret_cast<Activations *>(inputs->data) + input;
        rows.results[rows.count] = reinterpret_cast<float *>(result->data) + row * result->ne[0];
        if (++rows.count == MOST_ROWS) {
          flush(expert);
        }
      }
    }
    flush(expert);
  }
}

// The result holds the first slab of every row, then the second, and so on.
template <bool WHOLE>
void quantise_rows(Tensor *result, int thread, int threads) {
  const Tensor *source = result->src[0];
  const int64_t inputs = source->ne[0], rows = source->ne[1] * source->ne[2];
  for (int64_t row = rows * thread / threads; row < rows * (thread + 1) / threads; row++) {
    const size_t offset = row % source->ne[1] * source->nb[1] + row / source->ne[1] * source->nb[2];
    const float *values = reinterpret_cast<float *>(source->data + offset);
    auto *to = reinterpret_cast<Activations *>(result->data) + row;
    for (int64_t start = 0; start < inputs; start += SLAB, to += rows) {
      WHOLE ? quantise_whole(values + start, to)
            : quantise_groups(values + start, std::min<int64_t>(SLAB, inputs - start), to);
    }
  }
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

// Its sources are packed weights, quantised rows and, for experts, each row's
// choice of them.
EXPORT void product(Tensor *result, int thread, int threads, void *) {
  with_format(result->src[0]->type,
              [&](auto format) { multiply<decltype(format)>(result, thread, threads); });
}

EXPORT void tanh_of_rows(Tensor *result, int thread, int threads, void *) {
  const int64_t width = result->ne[0];
  for_own_rows(result, thread, threads, [&](float *to, int64_t row) {
    const float *from = floats_of(result->src[0]) + row * width;
    std::transform(from, from + width, to, [](float x) { return fast_tanh(x); });
  });
}

// Its sources are rows, a factor for each and, if wanted, a value to subtract
// from each first.
EXPORT void scale_rows(Tensor *result, int thread, int threads, void *) {
  const int64_t width = result->ne[0];
  for_own_rows(result, thread, threads, [&](float *to, int64_t row) {
    const float *from = floats_of(result->src[0]) + row * width;
    const float factor = floats_of(result->src[1])[row];
    const float origin = result->src[2] ? floats_of(result->src[2])[row] : 0;
    std::transform(from, from + width, to, [=](float x) { return (x - origin) * factor; });
  });
}

// Its sources are each row's results from its experts, and their shares.
EXPORT void weighted_sum(Tensor *result, int thread, int threads, void *) {
  const int64_t width = result->ne[0], used = result->src[0]->ne[1];
  for_own_rows(result, thread, threads, [&](float *to, int64_t row) {
    std::fill_n(to, width, 0);
    for (int64_t part = row * used; part < (row + 1) * used; part++) {
      const float *from = floats_of(result->src[0]) + part * width;
      const float share = floats_of(result->src[1])[part];
      std::transform(from, from + width, to, to,
                     [=](float x, float sum) { return sum + x * share; });
    }
  });
}
