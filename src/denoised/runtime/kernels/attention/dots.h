// The inner loop of attention. It multiplies queries by keys, and then weights by values.
//
// Each lane belongs to one key, or to one dimension of the values, so nothing is summed across
// lanes. The sums are of integers, and so are exact in any order.
#pragma once

#include <algorithm>

#include "./cache.h"

#ifdef __AVX512VNNI__

constexpr int QUERIES_AT_ONCE = 8;

// Adds two products of 16-bit numbers to each lane.
inline Words add_pair_products(Words sums, Ints a, Ints b) {
  // With the intrinsic, GCC copies each sum to another register and back.
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

#else

constexpr int QUERIES_AT_ONCE = 4;

inline Words add_pair_products(Words sums, Ints a, Ints b) {
  sums += (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  asm("" : "+x"(sums));  // or GCC reorders the additions, and runs out of registers
  return sums;
}

#endif

// Asks for the blocks that come next a few lines at a time, so that memory works while we multiply.
class BlockPrefetcher {
 public:
  // It has asked for all of them after that many calls.
  BlockPrefetcher(const Blocks &blocks, int count, int calls)
      : block_(blocks.data),
        stride_(blocks.stride),
        block_bytes_(BLOCK * head_bytes(blocks.size)),
        blocks_left_(count),
        lines_(count_of(count * block_bytes_ / LINE_BYTES, calls)) {}

  void some() {
    for (int line = 0; line < lines_ && blocks_left_; line++) {
      __builtin_prefetch(block_ + offset_, 0, 2);
      offset_ += LINE_BYTES;
      if (offset_ == block_bytes_) {
        block_ += stride_;
        offset_ = 0;
        blocks_left_--;
      }
    }
  }

 private:
  const char *block_;
  int64_t stride_;
  int block_bytes_, blocks_left_, lines_, offset_ = 0;
};

// TILE keys, or TILE dimensions of some values. It stays in the L1 cache while all queries pass.
struct Strip {
  const char *first_lines[VECTORS];
  int64_t run_stride;
  int runs;
};

// Takes COUNT rows at a time, and then the few that are left. A row has a pair of numbers for each
// line of the strip. `use` gets a row's index, the first of its lanes and their dot products.
template <int COUNT = QUERIES_AT_ONCE, class Use>
[[gnu::always_inline]] inline void multiply_strip(const Strip &strip, const int16_t *const *rows,
                                                  int first, int count, BlockPrefetcher *prefetcher,
                                                  Use use) {
  for (; first + COUNT <= count; first += COUNT) {
    Words sums[COUNT][VECTORS] = {};
#pragma GCC unroll 1
    for (int64_t run = 0; run < strip.runs; run++) {
      prefetcher->some();
#pragma GCC unroll 8
      for (int line = 0; line < RUN_LINES; line++) {
        const int64_t offset = run * strip.run_stride + line * LINE_BYTES;
#pragma GCC unroll 8
        for (int row = 0; row < COUNT; row++) {
          const int16_t *pair = rows[first + row] + 2 * (run * RUN_LINES + line);
#pragma GCC unroll 8
          for (int v = 0; v < VECTORS; v++) {
            const Ints lanes = read<Ints>(strip.first_lines[v] + offset);
            sums[row][v] = add_pair_products(sums[row][v], lanes, broadcast(read<int32_t>(pair)));
          }
        }
      }
    }
#pragma GCC unroll 8
    for (int row = 0; row < COUNT; row++) {
#pragma GCC unroll 8
      for (int v = 0; v < VECTORS; v++) {
        use(first + row, v * LANES, converted<Floats>((Ints)sums[row][v]));
      }
    }
  }
  if constexpr (COUNT > 1) {
    multiply_strip<COUNT - 1>(strip, rows, first, count, prefetcher, use);
  }
}
