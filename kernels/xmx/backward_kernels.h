// The backward pass on the device. One kernel sums dq and another dk and dv, each from its own scores. So every sum
// stays in one sub-group's registers and has one order: there are no atomics, and every run gives the same bits.
#pragma once

#include "products.h"
#include "scores.h"
#include "sweep.h"

namespace ra::xmx {

struct BackwardProblem {
  Operand q, k, v, dout;
  Intervals keys_of_query, queries_of_key;
  TileMask key_tiles, query_tiles;
  ScoreRules rule;
  HeadGroups groups;
  PerQuery lse, delta;
  View dq_sum, dk, dv;  // dq_sum is fp32, and lacks the scale
  int queries, keys, head_dim;
  bool accumulate;
};

// One query on each lane, with what the forward pass left of it.
template <bool kPlain>
struct FinishedQueries : QueryLanes<kPlain> {
  Floats log2_lse, delta;

  RA_INLINE FinishedQueries(const BackwardProblem& problem, int batch, int head, Ints queries)
      : QueryLanes<kPlain>(problem.rule, batch, Ints{} + head, queries),
        log2_lse(per_lane([&](int, int at) RA_LAMBDA { return problem.lse.at(batch, head, at) * kLog2E; }, queries)),
        delta(per_lane([&](int, int at) RA_LAMBDA { return problem.delta.at(batch, head, at); }, queries)) {}
};

// Turns q.k into the weights that dropout kept, and dout.v into the gradients of the scores.
template <bool kPlain, Rows kRows>
RA_INLINE void differentiate(Fragment& weights, Fragment& gradients, const ScoreRules& rule,
                             const FinishedQueries<kPlain>& queries, const KeyLanes<kPlain>& keys, int down) {
  const Pairs<kPlain, kRows> pairs{rule, queries, keys, down * kFragmentRows};
  Ints dropped{};  // a bit for each row
  if (pairs.drops())
    unrolled<kFragmentRows>([&](int row) RA_LAMBDA {
      const auto kept = pairs.kept(row);
      gradients[row] = kept ? gradients[row] * rule.kept_scale : 0.0f;
      dropped = kept ? dropped : dropped | 1 << row;
    });
  unrolled<kFragmentRows>([&](int row) RA_LAMBDA { gradients[row] -= pairs.of_query(queries.delta, row); });
  pairs.score(weights, [&](int row, Floats derivative) RA_LAMBDA { gradients[row] *= derivative; });
  unrolled<kFragmentRows>([&](int row) RA_LAMBDA {
    const Floats weight = exp2(weights[row] - pairs.of_query(queries.log2_lse, row));
    gradients[row] *= weight;
    weights[row] = (dropped & 1 << row) != 0 ? 0.0f : weight;
  });
}

// One sub-group adds the block's part to dq, for a tile of queries.
template <ra_dtype kDtype, TileShape kShape, bool kPlain>
struct QueryGradientKernel : BackwardProblem {
  RA_INLINE void operator()(Task task) const {
    // Under a causal mask the last tiles have the most work, so they start first.
    const int tiles = ceil_div(queries, kShape.rows), tile = tiles - 1 - task.tile;
    const Placement rows(tile * kShape.rows, kShape.rows, queries);
    const Ints query = tokens_from(rows.first, queries);
    const Sweep<kShape> sweep(keys_of_query, key_tiles, task.batch, query, rows.fresh_in_tile(), Share(tile, tiles));
    if (sweep.empty()) return;
    const FinishedQueries<kPlain> query_lanes(*this, task.batch, task.head, query);
    const int kv_head = groups.kv_head_of(task.head);
    const Matrix its_q = q.of(task.batch, task.head), its_dout = dout.of(task.batch, task.head);
    const Matrix its_k = k.of(task.batch, kv_head), its_v = v.of(task.batch, kv_head);

    for (int first_dimension = 0; first_dimension < head_dim; first_dimension += kShape.width) {
      WeightedSum<kDtype, kShape> dq(first_dimension);
      sweep.run(its_k, its_v, [&](const Columns<kShape>& columns) RA_LAMBDA {
        Tile<Fragment, kShape.rows, kShape.columns> weights, gradients;
        mma_transposed<kDtype, kShape>(weights, its_q, rows.first, its_k, columns.first);
        mma_transposed<kDtype, kShape>(gradients, its_dout, rows.first, its_v, columns.first);
        unrolled<kShape.columns / kLanes>([&](int across) RA_LAMBDA {
          const KeyLanes<kPlain> key_lanes(rule, task.batch, tokens_from(columns.first + across * kLanes, keys));
          unrolled<kShape.rows / kFragmentRows>([&](int down) RA_LAMBDA {
            differentiate<kPlain, Rows::kQueries>(weights[down][across], gradients[down][across], rule, query_lanes,
                                                  key_lanes, down);
          });
        });
        if (columns.masked)
          each_fragment<kShape.rows, kShape.columns>(
              [&](int down, int across) RA_LAMBDA { columns.mask(gradients[down][across], down, across, 0); });
        dq.add(gradients, its_k, columns.first);
      });
      dq.store_rows(rows.fresh_in_tile(), [&](int row) RA_LAMBDA {
        const int64_t to = dq_sum.offset(task.batch, rows.first + row, task.head);
        return [=, this](int dimension, Floats sum) RA_LAMBDA {
          const int count = head_dim - dimension;
          dq_sum.write_floats(to + dimension, count, dq_sum.read_floats(to + dimension, count) + sum);
        };
      });
    }
  }
};

// One sub-group writes dk and dv for a tile of keys, summed over the heads of its group.
template <ra_dtype kDtype, TileShape kShape, bool kPlain>
struct KeyGradientsKernel : BackwardProblem {
  using Sum = WeightedSum<kDtype, kShape>;

  RA_INLINE void operator()(Task task) const {
    const Placement rows(task.tile * kShape.rows, kShape.rows, keys);
    const Ints key = tokens_from(rows.first, keys);
    const Sweep<kShape> sweep(queries_of_key, query_tiles, task.batch, key, rows.fresh_in_tile(),
                              Share(task.tile, ceil_div(keys, kShape.rows)));
    const KeyLanes<kPlain> key_lanes(rule, task.batch, key);
    const Range heads = groups.heads_of(task.head);
    const Matrix its_k = k.of(task.batch, task.head), its_v = v.of(task.batch, task.head);

    for (int first_dimension = 0; first_dimension < head_dim; first_dimension += kShape.width) {
      Sum dk_sum(first_dimension), dv_sum(first_dimension);
      for (int head = heads.begin; head < heads.end; ++head) {
        const Matrix its_q = q.of(task.batch, head), its_dout = dout.of(task.batch, head);
        sweep.run(its_q, its_dout, [&](const Columns<kShape>& columns) RA_LAMBDA {
          Tile<Fragment, kShape.rows, kShape.columns> weights, gradients;
          mma_transposed<kDtype, kShape>(weights, its_k, rows.first, its_q, columns.first);
          mma_transposed<kDtype, kShape>(gradients, its_v, rows.first, its_dout, columns.first);
          unrolled<kShape.columns / kLanes>([&](int across) RA_LAMBDA {
            const Ints query = tokens_from(columns.first + across * kLanes, queries);
            const FinishedQueries<kPlain> query_lanes(*this, task.batch, head, query);
            unrolled<kShape.rows / kFragmentRows>([&](int down) RA_LAMBDA {
              differentiate<kPlain, Rows::kKeys>(weights[down][across], gradients[down][across], rule, query_lanes,
                                                 key_lanes, down);
            });
          });
          if (columns.masked)
            each_fragment<kShape.rows, kShape.columns>([&](int down, int across) RA_LAMBDA {
              columns.mask(weights[down][across], down, across, 0);
              columns.mask(gradients[down][across], down, across, 0);
            });
          dv_sum.add(weights, its_dout, columns.first);
          dk_sum.add(gradients, its_q, columns.first);
        });
      }
      store(task, rows, dk_sum, rule.scale, dk);
      store(task, rows, dv_sum, rule.kept_scale, dv);
    }
  }

  RA_INLINE void store(Task task, Placement rows, Sum& sums, float scale, const View& target) const {
    sums.store_rows(rows.fresh_in_tile(), [&](int row) RA_LAMBDA {
      const int64_t to = target.offset(task.batch, rows.first + row, task.head);
      return [=, this, &target](int dimension, Floats sum) RA_LAMBDA {
        const int count = head_dim - dimension;
        const Floats earlier = accumulate ? target.read_floats(to + dimension, count) : Floats{};
        target.write<kDtype>(to + dimension, count, earlier + sum * scale);
      };
    });
  }
};

// One sub-group writes one query's delta and clears its dq.
template <ra_dtype kDtype>
struct BackwardStartKernel {
  View out, dout, dq_sum;
  PerQuery dlse, delta;
  int head_dim;

  RA_INLINE void operator()(Task task) const {
    const auto start_of = [&](const View& view) RA_LAMBDA { return view.offset(task.batch, task.tile, task.head); };
    Floats products{};
    for (int dimension = 0; dimension < head_dim; dimension += kLanes) {
      const int count = head_dim - dimension;
      products += out.read_elements<kDtype>(start_of(out) + dimension, count) *
                  dout.read_elements<kDtype>(start_of(dout) + dimension, count);
      dq_sum.write_floats(start_of(dq_sum) + dimension, count, Floats{});
    }
    const float sum = sum_of_lanes(products) - (dlse.data ? dlse.at(task.batch, task.head, task.tile) : 0);
    per_lane([&](int lane) RA_LAMBDA {
      if (lane == 0) delta.at(task.batch, task.head, task.tile) = sum;
    });
  }
};

// One sub-group scales and rounds one query's dq.
template <ra_dtype kDtype>
struct BackwardFinishKernel {
  View dq_sum, dq;
  float scale;
  int head_dim;

  RA_INLINE void operator()(Task task) const {
    const int64_t from = dq_sum.offset(task.batch, task.tile, task.head);
    const int64_t to = dq.offset(task.batch, task.tile, task.head);
    for (int dimension = 0; dimension < head_dim; dimension += kLanes) {
      const int count = head_dim - dimension;
      dq.write<kDtype>(to + dimension, count, dq_sum.read_floats(from + dimension, count) * scale);
    }
  }
};

}  // namespace ra::xmx
