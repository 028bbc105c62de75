// ggml's types of weights: how a tile of each is packed, and how it is read again.
//
// Packing only interleaves the blocks of TILE outputs, four bytes at a time, so it adds no byte.
// A weight is scale * group_scale * (quant - OFFSET) - minimum. Only K-quants, whose blocks have
// several groups of inputs, have group scales. IQ4_XS counts as one.
#pragma once

#include "./tensors.h"
#include "./vectors.h"

constexpr uint32_t BIT = 0x01010101, NIBBLE = 0x0f0f0f0f;

inline Floats low_f16(Words words) { return from_f16(converted<Halves>(words)); }
inline Floats high_f16(Words words) { return low_f16(words >> 16); }

// A block of INPUTS weights has BYTES bytes. If that is no multiple of four, two of them are an F16
// scale at HALF_AT. A format's `quants` gives, in each word, one output's unsigned quants for four
// inputs in a row.
template <int INPUTS_, int BYTES_, int HALF_AT = -1>
struct Packed {
  static constexpr int INPUTS = INPUTS_, BYTES = BYTES_, WORDS = BYTES / 4;
  static constexpr bool IS_K_QUANT = INPUTS == SLAB, HAS_MINIMUMS = false;

  static void pack(const char *block, int output, char *tile) {
    for (int word = 0; word < WORDS; word++) {
      std::memcpy(tile + 4 * (word * TILE + output), block + 2 * (HALF_AT == 0) + 4 * word, 4);
    }
    if constexpr (HALF_AT >= 0) {
      std::memcpy(tile + 4 * WORDS * TILE + 2 * output, block + HALF_AT, 2);
    }
  }

  Words word(int index) const { return read<Words>(tile + 4 * (index * TILE + v * LANES)); }
  Floats scale() const { return from_f16(read<Halves>(tile + 4 * WORDS * TILE + 2 * v * LANES)); }

  const char *tile;
  int v;  // which of the tile's vectors
};

struct Q4_0 : Packed<32, 18, 0> {
  static constexpr int TYPE = 2, BITS = 4, OFFSET = 8, GROUP = 32;

  Words quants(int, int step) const { return word(step % 4) >> step / 4 * 4 & NIBBLE; }
};

// Joins one step's low nibbles with their fifth bits.
inline Words five_bits(Words nibbles, Words fifth_bits, int step) {
  // The product spreads four bits over four bytes.
  const Words fifth = (fifth_bits >> 4 * step & 15) * 0x02040810 & BIT << 4;
  return (nibbles >> step / 4 * 4 & NIBBLE) | fifth;
}

struct Q5_0 : Packed<32, 22, 0> {
  static constexpr int TYPE = 6, BITS = 5, OFFSET = 16, GROUP = 32;

  Words quants(int, int step) const { return five_bits(word(1 + step % 4), word(0), step); }
};

// The file's quants have no offset. We take one off, so that a group's sums fit in 16 bits, and
// the minimum makes up for it.
struct Q5_1 : Packed<32, 24> {
  static constexpr int TYPE = 7, BITS = 5, OFFSET = 16, GROUP = 32;
  static constexpr bool HAS_MINIMUMS = true;

  Words quants(int, int step) const { return five_bits(word(2 + step % 4), word(1), step); }
  Floats scale() const { return low_f16(word(0)); }
  Floats minimum(int) const { return -OFFSET * scale() - high_f16(word(0)); }
};

struct Q8_0 : Packed<32, 34, 0> {
  static constexpr int TYPE = 8, BITS = 8, OFFSET = 128, GROUP = 32;

  Words quants(int, int step) const { return word(step) ^ BIT << 7; }
};

// The IQ4 types look each nibble up in this table. Its values are then multiplied as Q8_0's are.
inline Words iq4_quants(Words nibbles, int step) {
  const __m128i table =
      _mm_setr_epi8(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113);
  return looked_up(table, nibbles >> step / 4 * 4 & NIBBLE) ^ BIT << 7;
}

struct IQ4_NL : Packed<32, 18, 0> {
  static constexpr int TYPE = 20, BITS = 8, OFFSET = 128, GROUP = 32;

  Words quants(int, int step) const { return iq4_quants(word(step % 4), step); }
};

struct IQ4_XS : Packed<256, 136> {
  static constexpr int TYPE = 23, BITS = 8, OFFSET = 128, GROUP = 32;

  Words quants(int group, int step) const {
    return iq4_quants(word(2 + 4 * group + step % 4), step);
  }

  Floats scale() const { return low_f16(word(0)); }

  Ints group_scale(int group) const {
    const Words low = word(1) >> 4 * group & 15;
    const Words high = word(0) >> (16 + 2 * group) & 3;
    return (Ints)(low | high << 4) - 32;
  }
};

struct Q2_K : Packed<256, 84> {
  static constexpr int TYPE = 10, BITS = 2, OFFSET = 0, GROUP = 16;
  static constexpr bool HAS_MINIMUMS = true;

  Words quants(int group, int step) const {
    const int side = group / 8, quarter = group / 2 % 4, at = group % 2 * 4 + step;
    return word(4 + 8 * side + at) >> 2 * quarter & 3 * BIT;
  }

  Floats scale() const { return low_f16(word(20)); }
  Ints group_scale(int group) const { return four_bits(0, group); }

  Floats minimum(int group) const {
    return high_f16(word(20)) * converted<Floats>(four_bits(1, group));
  }

  // A group's scale (0) or minimum (1).
  Ints four_bits(int which, int group) const {
    return (Ints)(word(group / 4) >> (group % 4 * 8 + 4 * which) & 15);
  }
};

struct Q3_K : Packed<256, 110, 108> {
  static constexpr int TYPE = 11, BITS = 3, OFFSET = 4, GROUP = 16;

  Words quants(int group, int step) const {
    const int side = group / 8, quarter = group / 2 % 4, at = group % 2 * 4 + step;
    const Words low = word(8 + 8 * side + at) >> 2 * quarter & 3 * BIT;
    const Words high = word(at) >> group / 2 & BIT;
    return low | high << 2;
  }

  Ints group_scale(int group) const {
    const Words low = word(24 + group / 4 % 2) >> (group % 4 * 8 + group / 8 * 4) & 15;
    const Words high = word(26) >> (group % 4 * 8 + group / 4 * 2) & 3;
    return (Ints)(low | high << 4) - 32;
  }
};

template <int TYPE_, int BITS_>
struct WithMinimums : Packed<256, 16 + 32 * BITS_> {
  static constexpr int TYPE = TYPE_, BITS = BITS_, OFFSET = 0, GROUP = 32;
  static constexpr bool HAS_MINIMUMS = true;

  Words quants(int group, int step) const {
    const Words low = this->word(8 * BITS - 28 + group / 2 * 8 + step) >> group % 2 * 4 & NIBBLE;
    if constexpr (BITS == 5) {
      return low | (this->word(4 + step) >> group & BIT) << 4;
    }
    return low;
  }

  Floats scale() const { return low_f16(this->word(0)); }
  Ints group_scale(int group) const { return six_bits(0, group); }

  Floats minimum(int group) const {
    return high_f16(this->word(0)) * converted<Floats>(six_bits(1, group));
  }

  // A group's scale (0) or minimum (1). The last four borrow two bits each from the first four.
  Ints six_bits(int which, int group) const {
    const Words first = this->word(1 + which) >> group % 4 * 8;
    const Words last = this->word(3) >> (group % 4 * 8 + 4 * which);
    return (Ints)(group < 4 ? first & 63 : (last & 15) | (first >> 2 & 48));
  }
};

using Q4_K = WithMinimums<12, 4>;
using Q5_K = WithMinimums<13, 5>;

struct Q6_K : Packed<256, 210, 208> {
  static constexpr int TYPE = 14, BITS = 6, OFFSET = 32, GROUP = 16;

  Words quants(int group, int step) const {
    const int side = group / 8, quarter = group / 2 % 4, at = group % 2 * 4 + step;
    const Words low = word(16 * side + quarter % 2 * 8 + at) >> quarter / 2 * 4 & NIBBLE;
    const Words high = word(32 + 8 * side + at) >> 2 * quarter & 3 * BIT;
    return low | high << 4;
  }

  Ints group_scale(int group) const {
    return (Ints)(word(48 + group / 4) << (24 - group % 4 * 8)) >> 24;
  }
};

// Calls the function with a value of the format for this ggml type, if we have one.
template <class Function>
bool with_format(int type, Function function) {
  return with_one_of(type, function, Q4_0{}, Q5_0{}, Q5_1{}, Q8_0{}, IQ4_NL{}, IQ4_XS{}, Q2_K{},
                     Q3_K{}, Q4_K{}, Q5_K{}, Q6_K{});
}
