// ggml's types of weights: how a tile of each is packed, and how it is unpacked
// into a slab.
//
// Packing only interleaves the blocks of TILE outputs, four bytes at a time, so
// it adds no byte. A weight is scale * (quant - OFFSET) - minimum, and each
// GROUP of inputs has its own scale.
#pragma once

#include "./vectors.h"

// Each word holds one output's unsigned quants for four inputs in a row.
struct alignas(64) Slab {
  Words quants[SLAB / 4][VECTORS];
  Floats scales[SLAB / 16][VECTORS];
  Floats minimums[SLAB / 32][VECTORS];
};

constexpr uint32_t BIT = 0x01010101, NIBBLE = 0x0f0f0f0f;

// A block of INPUTS weights has BYTES bytes. If that is no multiple of four,
// two of them are an F16 scale at HALF_AT.
template <int INPUTS_, int BYTES_, int HALF_AT = -1>
struct Packed {
  static constexpr int INPUTS = INPUTS_, BYTES = BYTES_, WORDS = BYTES / 4;
  static constexpr bool HAS_MINIMUMS = false;

  static void pack(const char *block, int output, char *tile) {
    for (int word = 0; word < WORDS; word++) {
      std::memcpy(tile + 4 * (word * TILE + output), block + 2 * (HALF_AT == 0) + 4 * word, 4);
    }
    if constexpr (HALF_AT >= 0) {
      std::memcpy(tile + 4 * WORDS * TILE + 2 * output, block + HALF_AT, 2);
    }
  }

  Words word(int index) const { return read<Words>(tile + 4 * (index * TILE + v * LANES)); }
  Floats half() const { return from_f16(read<Halves>(tile + 4 * WORDS * TILE + 2 * v * LANES)); }

  const char *tile;
  int v;  // which of the tile's vectors
};

struct Q4_0 : Packed<32, 18, 0> {
  static constexpr int TYPE = 2, BITS = 4, OFFSET = 8, GROUP = 32;

  void unpack(int block, Slab *slab) const {
    slab->scales[block][v] = half();
    for (int i = 0; i < 8; i++) {
      slab->quants[8 * block + i][v] = word(i % 4) >> i / 4 * 4 & NIBBLE;
    }
  }
};

struct Q5_0 : Packed<32, 22, 0> {
  static constexpr int TYPE = 6, BITS = 5, OFFSET = 16, GROUP = 32;

  void unpack(int block, Slab *slab) const {
    slab->scales[block][v] = half();
    for (int i = 0; i < 8; i++) {
      // The product spreads four bits over four bytes.
      const Words fifth = (word(0) >> 4 * i & 15) * 0x02040810 & BIT << 4;
      slab->quants[8 * block + i][v] = (word(1 + i % 4) >> i / 4 * 4 & NIBBLE) | fifth;
    }
  }
};

struct Q8_0 : Packed<32, 34, 0> {
  static constexpr int TYPE = 8, BITS = 8, OFFSET = 128, GROUP = 32;

  void unpack(int block, Slab *slab) const {
    slab->scales[block][v] = half();
    for (int i = 0; i < 8; i++) {
      slab->quants[8 * block + i][v] = word(i) ^ BIT << 7;
    }
  }
};

template <int TYPE_, int BITS_>
struct WithMinimums : Packed<256, 16 + 32 * BITS_> {
  static constexpr int TYPE = TYPE_, BITS = BITS_, OFFSET = 0, GROUP = 32;
  static constexpr bool HAS_MINIMUMS = true;

  void unpack(int, Slab *slab) const {
    const int v = this->v;
    const Floats scale = from_f16(converted<Halves>(this->word(0)));
    const Floats minimum = from_f16(converted<Halves>(this->word(0) >> 16));
#pragma GCC unroll 8
    for (int group = 0; group < 8; group++) {
      slab->scales[group][v] = scale * six_bits(0, group);
      slab->minimums[group][v] = minimum * six_bits(1, group);
      for (int i = 0; i < 8; i++) {
        Words quants = this->word(8 * BITS - 28 + group / 2 * 8 + i) >> group % 2 * 4 & NIBBLE;
        if constexpr (BITS == 5) {
          quants |= (this->word(4 + i) >> group & BIT) << 4;
        }
        slab->quants[8 * group + i][v] = quants;
      }
    }
  }

  // A group's scale (0) or minimum (1). The last four borrow two bits each from
  // the first four.
  Floats six_bits(int which, int group) const {
    const Words first = this->word(1 + which) >> group % 4 * 8;
    const Words last = this->word(3) >> (group % 4 * 8 + 4 * which);
    return converted<Floats>((Ints)(group < 4 ? first & 63 : (last & 15) | (first >> 2 & 48)));
  }
};

using Q4_K = WithMinimums<12, 4>;
using Q5_K = WithMinimums<13, 5>;

struct Q6_K : Packed<256, 210, 208> {
  static constexpr int TYPE = 14, BITS = 6, OFFSET = 32, GROUP = 16;

  void unpack(int, Slab *slab) const {
    const Floats scale = half();
#pragma GCC unroll 16
    for (int group = 0; group < 16; group++) {
      const Ints own = (Ints)(word(48 + group / 4) << (24 - group % 4 * 8)) >> 24;
      slab->scales[group][v] = scale * converted<Floats>(own);
      const int side = group / 8, quarter = group / 2 % 4;
      for (int i = group % 2 * 4; i < group % 2 * 4 + 4; i++) {
        const Words low = word(16 * side + quarter % 2 * 8 + i) >> quarter / 2 * 4 & NIBBLE;
        const Words high = word(32 + 8 * side + i) >> 2 * quarter & 3 * BIT;
        slab->quants[group / 2 * 8 + i][v] = low | high << 4;
      }
    }
  }
};

// Calls the function with a value of the format for this ggml type, if we have
// one.
template <class Function>
bool with_format(int type, Function function) {
  const auto among = [&](auto... formats) {
    return ((formats.TYPE == type && (function(formats), true)) || ...);
  };
  return among(Q4_0{}, Q5_0{}, Q8_0{}, Q4_K{}, Q5_K{}, Q6_K{});
}
