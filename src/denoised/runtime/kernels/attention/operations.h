// One layer's attention for all the requests of a step, as three operations of the graph: store the
// new keys and values, attend piece by piece, and combine the partial results.
#pragma once

#include <algorithm>
#include <cmath>

#include "./pieces.h"

inline const Row *rows_of(const Tensor *table) {
  return reinterpret_cast<const Row *>(table->data);
}

// One KV head of one sequence.
struct HeadCache {
  HeadCache(const Layer &layer, const Row &row, int kv_head) {
    const LayerCache &cache = row.caches[layer.index];
    const int64_t part = BLOCK * head_bytes(layer.head_size);
    keys = {cache.keys + kv_head * part, layer.kv_heads * part, padded_head(layer.head_size)};
    values = {cache.values + kv_head * part, keys.stride, keys.size};
    length = cache.length;
  }

  Blocks keys, values;
  int length;
};

inline void store_rows(const Layer &layer, const Tensor *keys, const Tensor *values,
                       const Row *rows, int thread, int threads) {
  const int64_t row_count = keys->ne[2];
  // Head by head, so that two threads seldom write to the same line.
  for_own_share(layer.kv_heads * row_count, thread, threads, [&](int64_t index) {
    const int kv_head = index / row_count;
    const int64_t row = index % row_count;
    const HeadCache cache(layer, rows[row], kv_head);
    const int place = rows[row].position % cache.length;
    RoundedHead head;
    head.set_query_or_key(keys->row(row * layer.kv_heads + kv_head), layer.head_size);
    cache.keys.store_key(place, head);
    head.set_value(values->row(row * layer.kv_heads + kv_head), layer.head_size);
    cache.values.store_value(place, head);
  });
}

// Finds one sequence's queries in the step's tensors.
struct QueryPlaces {
  const Step &step;
  const Sequence &sequence;
  const Tensor *partials;

  int64_t row(int64_t query) const { return sequence.first_row + query / step.sharing_heads(); }

  // Among all the heads of all the step's rows.
  int64_t head(int kv_head, int64_t query) const {
    const int sharing = step.sharing_heads();
    return row(query) * step.layer.heads + kv_head * sharing + query % sharing;
  }

  Partial *partial(int kv_head, int64_t query, int which) const {
    const int64_t own = (which * step.layer.kv_heads + kv_head) * sequence.queries + query;
    const int64_t index = sequence.first_partial + own;
    return reinterpret_cast<Partial *>(partials->data + index * partials->nb[1]);
  }
};

inline void attend_span(const HeadCache &cache, int span, const Query *queries, int count) {
  for (int position = span * SPAN_KEYS; position < (span + 1) * SPAN_KEYS; position += TILE_KEYS) {
    const int place = position % cache.length;
    Tile tile(position, cache.keys.from(place), cache.values.from(place));
    for (int index = 0; index < count; index++) {
      tile.include(queries[index]);
    }
    tile.attend(cache.keys.from((place + TILE_KEYS) % cache.length));
  }
}

inline void attend_piece(const QueryPlaces &places, const Piece &piece, const Tensor *heads) {
  const Layer &layer = places.step.layer;
  const Sequence &sequence = places.sequence;
  const int count = piece.end_query - piece.first_query;
  const int size = padded_head(layer.head_size);

  Query queries[MOST_QUERIES];
  int first_span = piece.end_span;
  int end_span = piece.first_span;
  for (int index = 0; index < count; index++) {
    const int64_t number = piece.first_query + index;
    const Row &row = places.step.rows[places.row(number)];
    Query &query = queries[index];
    query.head.set_query_or_key(heads->row(places.head(piece.kv_head, number)), layer.head_size);
    query.head.scale *= layer.scale * static_cast<float>(M_LOG2E);
    query.first = row.first;
    query.end = row.end;
    query.partial = places.partial(piece.kv_head, number,
                                   sequence.is_split ? piece.first_span - sequence.first_span : 0);
    query.partial->clear(size);
    first_span = std::min(first_span, std::max(query.first / SPAN_KEYS, piece.first_span));
    end_span = std::max(end_span, std::min<int>(count_of(query.end, SPAN_KEYS), piece.end_span));
  }

  // The first span is summed where the total goes. Each later one is summed apart, and added to it.
  const HeadCache cache(layer, places.step.rows[sequence.first_row], piece.kv_head);
  if (first_span < end_span) {
    attend_span(cache, first_span, queries, count);
  }
  for (int span = first_span + 1; span < end_span; span++) {
    for (int index = 0; index < count; index++) {
      queries[index].partial = places.partial(piece.kv_head, piece.first_query + index, 1);
      queries[index].partial->clear(size);
    }
    attend_span(cache, span, queries, count);
    for (int index = 0; index < count; index++) {
      Partial *own = queries[index].partial;
      places.partial(piece.kv_head, piece.first_query + index, 0)->add(*own, own->values(), size);
    }
  }
}

// A thread takes the next piece when it has finished its last.
inline void attend_pieces(const Step &step, int *next_piece, const Tensor *heads,
                          const Tensor *partials) {
  const auto take = [&] { return __atomic_fetch_add(next_piece, 1, __ATOMIC_RELAXED); };
  int taken = take();
  int number = 0;
  step.for_each_piece([&](const Sequence &sequence, const Piece &piece) {
    if (number++ == taken) {
      attend_piece({step, sequence, partials}, piece, heads);
      taken = take();
    }
  });
}

inline void combine_partials(const Step &step, const Tensor *partials, Tensor *result, int thread) {
  const Layer &layer = step.layer;
  step.for_each_sequence([&](const Sequence &sequence) {
    const QueryPlaces places{step, sequence, partials};
    for_own_share(layer.kv_heads * sequence.queries, thread, step.threads, [&](int64_t index) {
      const int kv_head = index / sequence.queries;
      const int64_t query = index % sequence.queries;
      Partial *total = places.partial(kv_head, query, 0);
      for (int span = 1; sequence.is_split && span < sequence.spans; span++) {
        Partial *own = places.partial(kv_head, query, span);
        total->add(*own, own->values(), layer.head_size);
      }
      const float factor = 1 / total->weight_sum;
      std::transform(total->values(), total->values() + layer.head_size,
                     result->row(places.head(kv_head, query)),
                     [=](float sum) { return sum * factor; });
    });
  });
}
