// What all passes know about a call: its sizes, its tensors, and how a product of q and k becomes a weight.
#pragma once

#include "vector_unit.h"
#include "visibility.h"

namespace ra::cpu {

// One query per lane, or one query in all lanes.
struct QueryTraits {
  Floats slope;
  Words position, stream;
};

// The score rules on vectors, in base e.
class LaneRules : public ScoreRules {
 public:
  explicit LaneRules(const ra_block& block)
      : ScoreRules(block), plain(is_plain(block.scores)), product_scale(caps() ? scale_over_softcap : scale) {}

  const bool plain;  // the scaled product is the score, and no weight is dropped
  const float product_scale;

  RA_INLINE uint32_t key_position(int batch, int key) const { return key_positions ? key_positions_of(batch)[key] : 0; }

  RA_INLINE QueryTraits traits(Token query) const {
    const uint32_t position = query_positions ? query_positions[query.index] : 0;
    const uint32_t of_head = drops() ? head_stream(query.batch, query.head) : 0;
    return {splat(slopes ? slope(query.batch, query.head) : 0.f), splat(position),
            splat(dropout::query_stream(of_head, position))};
  }

  struct Score {
    Floats value, derivative;  // by scale * q.k
  };

  // `product` is product_scale * q.k.
  RA_INLINE Score score(Floats product, const QueryTraits& query, Words key_position) const {
    Score result{product, splat(1.f)};
    if (caps()) {
      const Floats bounded = tanh(product);
      result = {softcap * bounded, 1.f - bounded * bounded};
    }
    if (slopes)
      result.value -= query.slope * magnitude(__builtin_convertvector(Ints(query.position - key_position), Floats));
    return result;
  }

  // What dropout multiplies a weight by.
  RA_INLINE Floats keep(const QueryTraits& query, Words key_position) const {
    return keep(query, key_position, kept_scale);
  }

  RA_INLINE Floats keep(const QueryTraits& query, Words key_position, float if_kept) const {
    return dropout::draw(query.stream, key_position) >= drop_threshold ? splat(if_kept) : Floats{};
  }
};

struct Shape {
  int batch, queries, heads, head_dim;

  explicit Shape(const ra_block& block)
      : batch(int(block.batch)), queries(int(block.queries)), heads(int(block.heads)), head_dim(int(block.head_dim)) {}

  // The order of lse and delta: [batch, heads, queries].
  RA_INLINE int64_t rows() const { return int64_t(batch) * heads * queries; }
  RA_INLINE int64_t row_of(Token query) const {
    return (int64_t(query.batch) * heads + query.head) * queries + query.index;
  }

  // For passes over all rows: tasks of kRowsPerTask, in the order of the tensors' memory.
  int64_t row_tasks() const { return ceil_div<int64_t>(rows(), kRowsPerTask); }

  template <class Visit>
  RA_INLINE void for_each_row(int64_t task, Visit visit) const {
    const int64_t first = task * kRowsPerTask;
    Token query{int(first / heads / queries), int(first / heads % queries), int(first % heads)};
    for (int64_t left = least<int64_t>(kRowsPerTask, rows() - first); left > 0; --left) {
      visit(query);
      if (++query.head < heads) continue;
      query.head = 0;
      if (++query.index == queries) query.index = 0, ++query.batch;
    }
  }
};

struct Problem : Shape {
  int keys, kv_heads;
  HeadGroups groups;
  Tensor q, k, v;
  LaneRules rule;

  explicit Problem(const ra_block& block)
      : Shape(block),
        keys(int(block.keys)),
        kv_heads(int(block.kv_heads)),
        groups(block),
        q(block.q, head_dim),
        k(block.k, head_dim),
        v(block.v, head_dim),
        rule(block) {}

  RA_INLINE int64_t key_rows() const { return int64_t(batch) * kv_heads; }
  RA_INLINE int64_t group_rows() const { return int64_t(queries) * least(groups.group, heads); }
  bool has_few_rows() const { return group_rows() <= kFewRows; }

  // The tokens per tile, in whole panels: what fits the cache, or fewer if threads would go short of tasks.
  int tile_size(int64_t tokens, int cached_floats, int limit, int64_t threads) const {
    const int64_t panels = ceil_div<int64_t>(tokens, kPanel);
    const int64_t fitting = least(cached_floats / padded(head_dim), limit) / kPanel;
    const int64_t wanted_tiles = threads > 1 ? ceil_div(threads * kTasksPerThread, key_rows()) : 1;
    return int(ceil_div(panels, most(wanted_tiles, ceil_div(panels, fitting)))) * kPanel;
  }
};

}  // namespace ra::cpu
