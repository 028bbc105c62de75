// Some queries of one KV head, against one tile of its keys: scores, softmax and weighted values.
//
// Tiles lie at fixed positions, and a key that a query may not see gets a weight of exactly zero.
// So a query's result does not depend on the other queries, or on what the cache holds elsewhere.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "./dots.h"

constexpr int TILE_KEYS = 128, MOST_QUERIES = 64;
// Scores are powers of two. A smaller weight would change nothing, and could become subnormal.
constexpr float LEAST_POWER = -60;

// One query's attention over some of its keys, before it is divided by the sum of their weights.
// Its weighted values follow it in memory.
struct Partial {
  float top;  // a whole number that no score exceeds. A key's weight is 2 ** (score - top)
  float weight_sum;
  float padding[14];

  static constexpr int bytes(int size) { return sizeof(Partial) + size * sizeof(float); }

  float *values() { return reinterpret_cast<float *>(this + 1); }

  void clear(int size) {
    top = -FLT_MAX;
    weight_sum = 0;
    std::fill_n(values(), size, 0);
  }

  // Returns the factor by which its sums must shrink. As a power of two, that rounds nothing.
  float raise_top(float least) {
    if (least <= top) {
      return 1;
    }
    const float factor = exp2_of(broadcast(std::max(top - least, LEAST_POWER)))[0];
    top = least;
    return factor;
  }

  void add(Partial other, const float *other_values, int size) {
    const float own_share = raise_top(other.top);
    const float other_share = other.raise_top(top);
    weight_sum = weight_sum * own_share + other.weight_sum * other_share;
    for (int at = 0; at < size; at++) {
      values()[at] = values()[at] * own_share + other_values[at] * other_share;
    }
  }
};

struct Query {
  RoundedHead head;
  int first, end;  // the positions that it may see
  Partial *partial;
};

class Tile {
 public:
  Tile(int position, Blocks keys, Blocks values)
      : position_(position), keys_(keys), values_(values) {}

  // Takes a query, unless it sees none of these keys.
  void include(const Query &query) {
    const int first = std::max(query.first - position_, 0);
    const int end = std::min(query.end - position_, TILE_KEYS);
    if (first < end) {
      queries_[count_++] = &query;
      first_ = std::min(first_, first / TILE * TILE);
      end_ = std::max<int>(end_, rounded_up(end, TILE));
    }
  }

  // Adds these keys to each query's partial result. It prefetches the keys that come next.
  void attend(const Blocks &next_keys) {
    if (count_ == 0) {
      return;
    }
    score();
    // Each of these ends in a sum across lanes. In a loop of its own, the next query hides the
    // wait.
    for (int index = 0; index < count_; index++) {
      raise_top(index);
    }
    for (int index = 0; index < count_; index++) {
      weigh(index);
    }
    for (int index = 0; index < count_; index++) {
      round_weights(index);
    }
    add_values(next_keys);
  }

 private:
  int inner_loops() const {
    return count_of(count_, QUERIES_AT_ONCE) * (end_ - first_) / TILE * keys_.size / 16;
  }

  void score() {
    const int16_t *rows[MOST_QUERIES];
    for (int index = 0; index < count_; index++) {
      rows[index] = queries_[index]->head.numbers;
    }
    BlockPrefetcher prefetcher(values_.from(first_), (end_ - first_) / BLOCK, inner_loops());
    for (int key = first_; key < end_; key += TILE) {
      const Strip strip{{keys_.key(key), keys_.key(key + LANES)}, RUN_BYTES, keys_.size / 16};
      multiply_strip(strip, rows, 0, count_, &prefetcher, [&](int index, int lane, Floats dots) {
        write(scores_[index] + key + lane, dots * read<Floats>(keys_.scale(key + lane)));
      });
    }
  }

  // Calls the function with each vector of keys, and with a function that takes their numbers and
  // replaces those that the query may not see.
  template <class Function>
  [[gnu::always_inline]] void for_each_vector(const Query &query, Function function) const {
    if (query.first <= position_ && position_ + TILE_KEYS <= query.end) {
      for (int key = 0; key < TILE_KEYS; key += LANES) {
        function(key, [](Floats numbers, float) { return numbers; });
      }
      return;
    }
    for (int key = first_; key < end_; key += LANES) {
      const Ints positions = lane_numbers() + (position_ + key);
      const Ints is_seen = (positions >= query.first) & (positions < query.end);
      function(key,
               [=](Floats numbers, float other) { return is_seen ? numbers : broadcast(other); });
    }
  }

  void raise_top(int index) {
    const Query &query = *queries_[index];
    Floats highest = broadcast(-FLT_MAX);
    for_each_vector(query, [&](int key, auto if_seen) {
      highest = at_least(highest, if_seen(read<Floats>(scores_[index] + key), -FLT_MAX));
    });
    kept_[index] = query.partial->raise_top(std::ceil(largest_of(highest) * query.head.scale));
  }

  // Replaces each score by its weight, times the scale of its value.
  void weigh(int index) {
    const Query &query = *queries_[index];
    const float query_scale = query.head.scale;
    const float top = query.partial->top;
    const Blocks values = values_;
    Floats weight_sum = {};
    Floats scaled_sum = {};
    Floats largest_scaled = {};
    for_each_vector(query, [&](int key, auto if_seen) {
      const Floats powers = read<Floats>(scores_[index] + key) * query_scale - top;
      const Floats weights = exp2_of(at_least(powers, broadcast(LEAST_POWER)));
      const Floats scaled = if_seen(weights * read<Floats>(values.scale(key)), 0);
      weight_sum += if_seen(weights, 0);
      scaled_sum += scaled;
      largest_scaled = at_least(largest_scaled, scaled);
      write(scores_[index] + key, scaled);
    });
    query.partial->weight_sum = query.partial->weight_sum * kept_[index] + sum_of(weight_sum);
    // std::max keeps a NaN in its first argument.
    weight_scales_[index] = std::max(sum_of(scaled_sum) * (1 / LARGEST_WEIGHT_SUM),
                                     largest_of(largest_scaled) * (1 / LARGEST_SHORT));
  }

  void round_weights(int index) {
    const float factor = inverse_of(weight_scales_[index]);
    const int end = end_;
    for (int key = first_; key < end; key += LANES) {
      const Floats weights = read<Floats>(scores_[index] + key) * factor;
      write(weights_[index] + key, converted<Shorts>(rounded(weights)));
    }
  }

  void add_values(const Blocks &next_keys) {
    const int16_t *rows[MOST_QUERIES];
    float *sums[MOST_QUERIES];
    for (int index = 0; index < count_; index++) {
      rows[index] = weights_[index] + first_;
      sums[index] = queries_[index]->partial->values();
    }
    BlockPrefetcher prefetcher(next_keys, TILE_KEYS / BLOCK, inner_loops());
    for (int dimension = 0; dimension < values_.size; dimension += TILE) {
      const Strip strip{
          {values_.value(first_, dimension), values_.value(first_, dimension + LANES)},
          values_.stride,
          (end_ - first_) / BLOCK};
      multiply_strip(strip, rows, 0, count_, &prefetcher, [&](int index, int lane, Floats dots) {
        float *sum = sums[index] + dimension + lane;
        const Floats kept = read<Floats>(sum) * kept_[index];
        write(sum, multiply_add(dots, broadcast(weight_scales_[index]), kept));
      });
    }
  }

  const int position_;
  const Blocks keys_, values_;
  int first_ = TILE_KEYS, end_ = 0;  // the keys that any query sees, in whole strips
  int count_ = 0;
  const Query *queries_[MOST_QUERIES];
  float kept_[MOST_QUERIES];  // the share of each partial result that remains
  float weight_scales_[MOST_QUERIES];
  alignas(64) float scores_[MOST_QUERIES][TILE_KEYS + 16];
  alignas(64) int16_t weights_[MOST_QUERIES][TILE_KEYS];
};
