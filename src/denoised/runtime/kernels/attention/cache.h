// The KV cache as our attention keeps it: 16-bit integers, in the order that the inner loop reads.
//
// Integers multiply twice as fast as floats, and at 16 bits they are about as precise as F16. Each
// key and each value has a scale of its own, so it does not depend on its neighbours.
//
// A block holds 16 positions, one head after another. A head's part is a series of runs, and then
// the 16 scales. A run is 8 lines of 16 words, and a word is a pair of numbers:
//
//            a line holds              a run covers
//   keys     2 dimensions of 16 keys   16 dimensions
//   values   16 dimensions of 2 keys   16 dimensions
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "../tensors.h"
#include "../vectors.h"

constexpr int BLOCK = 16, LINE_BYTES = 64, RUN_LINES = 8, RUN_BYTES = RUN_LINES * LINE_BYTES;
constexpr int HEAD_MULTIPLE = 32, LARGEST_HEAD = 512;

// These bounds keep every sum of products within 31 bits. A query times a key is at most the
// product of their lengths, and weights times values at most the weights' sum times one value.
constexpr float LARGEST_SHORT = 32767, LONGEST_KEY = 46000;
constexpr float LARGEST_VALUE = 8191, LARGEST_WEIGHT_SUM = 262000;

// Zeros fill a head up to this size.
constexpr int padded_head(int size) { return rounded_up(size, HEAD_MULTIPLE); }

// The bytes that one head takes for each position.
constexpr int head_bytes(int size) { return padded_head(size) * sizeof(int16_t) + sizeof(float); }

// Returns what to multiply by, to divide by a scale. Numbers too small to matter become zeros.
inline float inverse_of(float scale) { return scale > 1e-36f ? 1 / scale : 0; }

// One head of a query, a key or a value, rounded to 16 bits. If any of its numbers is not finite,
// neither is its scale.
struct alignas(64) RoundedHead {
  int16_t numbers[LARGEST_HEAD];
  float scale;

  void set(const float *head, int size, float largest_number, float longest) {
    alignas(64) float padded[LARGEST_HEAD];
    const int count = padded_head(size);
    std::fill(std::copy_n(head, size, padded), padded + count, 0);
    Floats squares = {};
    Floats largest = {};
    for (int at = 0; at < count; at += LANES) {
      const Floats some = read<Floats>(padded + at);
      squares = multiply_add(some, some, squares);
      largest = at_least(largest, at_least(some, -some));
    }
    scale = std::max(std::sqrt(sum_of(squares)) / longest, largest_of(largest) / largest_number);
    const float factor = inverse_of(scale);
    for (int at = 0; at < count; at += LANES) {
      write(numbers + at, converted<Shorts>(rounded(read<Floats>(padded + at) * factor)));
    }
  }

  void set_query_or_key(const float *head, int size) {
    set(head, size, LARGEST_SHORT, LONGEST_KEY);
  }

  void set_value(const float *head, int size) { set(head, size, LARGEST_VALUE, INFINITY); }
};

// The keys or the values of one head, from the start of a block on.
struct Blocks {
  char *data;
  int64_t stride;  // from one block to the next
  int size;        // of the padded head

  Blocks from(int position) const { return {block_of(position), stride, size}; }

  char *block_of(int position) const { return data + position / BLOCK * stride; }

  // The word that has the first two dimensions of a key.
  char *key(int position) const { return block_of(position) + position % BLOCK * 4; }

  // The number that has one dimension of a value.
  char *value(int position, int dimension) const {
    char *line =
        block_of(position) + dimension / 16 * RUN_BYTES + position % BLOCK / 2 * LINE_BYTES;
    return line + dimension % 16 * 4 + position % 2 * 2;
  }

  char *scale(int position) const { return key(position) + size / 16 * RUN_BYTES; }

  void store_key(int position, const RoundedHead &head) const {
    char *words = key(position);
    for (int pair = 0; pair < size / 2; pair++) {
      write(words + pair * LINE_BYTES, read<int32_t>(head.numbers + 2 * pair));
    }
    write(scale(position), head.scale);
  }

  void store_value(int position, const RoundedHead &head) const {
    for (int first = 0; first < size; first += 16) {
      char *line = value(position, first);
      for (int lane = 0; lane < 16; lane++) {
        write(line + 4 * lane, head.numbers[first + lane]);
      }
    }
    write(scale(position), head.scale);
  }
};
