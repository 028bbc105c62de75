// Cuts one layer's attention into pieces of work, for the threads to take in turn.
//
// A piece is some queries of one KV head. If there are too few of those for the threads, it is also
// just one span of their keys. Spans lie at fixed positions. Each is summed by itself, and they are
// added in order, so the result is the same however the work was cut.
#pragma once

#include <algorithm>

#include "./tile.h"

constexpr int SPAN_KEYS = 512;
constexpr int PIECES_A_THREAD = 4;  // so that none waits long for the last piece

// Python fills these three. See runtime/packed_attention.py.
struct Layer {
  int index, head_size, heads, kv_heads;
  float scale;
  int next_piece;
};

struct LayerCache {
  char *keys, *values;
  int64_t length;  // position p is in row p modulo this
};

struct Row {
  const LayerCache *caches;  // of its sequence, for each layer
  int64_t position;
  int64_t first, end;  // the positions that it may see
};

// The rows that one request has in the step.
struct Sequence {
  int64_t first_row;
  int64_t queries;  // of each KV head. They go through the heads that share it, row by row
  int64_t groups;   // that those queries are cut into
  int first_span, spans;
  bool is_split;  // each span is a piece, and has partial results of its own
  int64_t first_partial;

  // A query has one for each span, or else one for its total and one for the span in hand.
  int partials_a_query() const { return is_split ? spans : 2; }
};

struct Piece {
  int kv_head;
  int64_t first_query, end_query;
  int first_span, end_span;
};

struct Step {
  const Layer &layer;
  const Row *rows;
  int64_t row_count;
  int64_t partial_count;  // that there is room for; at least two for each query
  int threads;

  int sharing_heads() const { return layer.heads / layer.kv_heads; }

  template <class Function>
  void for_each_sequence(Function function) const {
    int64_t spare_partials = partial_count - 2 * row_count * layer.heads;
    int64_t first_partial = 0;
    for (int64_t first_row = 0; first_row < row_count;) {
      Sequence sequence = cut(first_row, spare_partials);
      sequence.first_partial = first_partial;
      function(sequence);
      const int64_t queries = sequence.queries * layer.kv_heads;
      first_partial += queries * sequence.partials_a_query();
      spare_partials -= queries * (sequence.partials_a_query() - 2);
      first_row += sequence.queries / sharing_heads();
    }
  }

  template <class Function>
  void for_each_piece(Function function) const {
    for_each_sequence([&](const Sequence &sequence) {
      const int end_span = sequence.first_span + sequence.spans;
      const int spans_a_piece = sequence.is_split ? 1 : sequence.spans;
      for (int kv_head = 0; kv_head < layer.kv_heads; kv_head++) {
        for (int span = sequence.first_span; span < end_span; span += spans_a_piece) {
          // Later rows see more keys, and the largest pieces should go first.
          for (int64_t group = sequence.groups - 1; group >= 0; group--) {
            const int64_t first = sequence.queries * group / sequence.groups;
            const int64_t end = sequence.queries * (group + 1) / sequence.groups;
            function(sequence, Piece{kv_head, first, end, span, span + spans_a_piece});
          }
        }
      }
    });
  }

 private:
  Sequence cut(int64_t first_row, int64_t spare_partials) const {
    Sequence sequence{};
    sequence.first_row = first_row;
    int64_t first_key = INT64_MAX;
    int64_t end_key = 0;
    for (int64_t row = first_row; row < row_count; row++) {
      if (rows[row].caches != rows[first_row].caches) {
        break;
      }
      sequence.queries += sharing_heads();
      first_key = std::min(first_key, rows[row].first);
      end_key = std::max(end_key, rows[row].end);
    }
    sequence.first_span = first_key / SPAN_KEYS;
    sequence.spans = count_of(end_key, SPAN_KEYS) - sequence.first_span;

    const int64_t fewest_groups = count_of(sequence.queries, MOST_QUERIES);
    const bool is_short_of_pieces = layer.kv_heads * fewest_groups < PIECES_A_THREAD * threads;
    const int64_t more_partials = layer.kv_heads * sequence.queries * (sequence.spans - 2);
    sequence.is_split = is_short_of_pieces && sequence.spans > 1 && more_partials <= spare_partials;

    // Each group reads the keys again, so there are more only if a thread would have no piece.
    const int pieces_a_group = layer.kv_heads * (sequence.is_split ? sequence.spans : 1);
    sequence.groups =
        std::clamp(count_of(threads, pieces_a_group), fewest_groups, sequence.queries);
    return sequence;
  }
};
