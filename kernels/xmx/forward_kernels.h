// The forward pass on the device.
#pragma once

#include "scores.h"
#include "softmax.h"
#include "sweep.h"

namespace ra::xmx {

struct OutAndLse {
  View out;
  PerQuery lse;
};

struct ForwardProblem {
  Operand q, k, v;
  Intervals keys_of_query;
  TileMask key_tiles;
  ScoreRules rule;
  Folding folding;
  OutAndLse previous;  // without an output, a pass starts from the sinks
  const float* sinks;
  OutAndLse result;  // with `splits` times the batch rows: split s of row b is row b * splits + s
  int queries, keys, head_dim, row_tiles, splits;
};

// One sub-group attends a tile of rows to one split of the keys. The first split also takes in the previous state.
template <ra_dtype kDtype, TileShape kShape, bool kPlain>
struct ForwardKernel : ForwardProblem {
  RA_INLINE void operator()(Task task) const {
    // Under a causal mask the last tiles have the most work, so they start first.
    const int split = task.tile / row_tiles, row_tile = row_tiles - 1 - task.tile % row_tiles;
    const Placement rows(row_tile * kShape.rows, kShape.rows, queries * folding.heads_per_query);
    const Ints row_of_lane = tokens_from(rows.first, rows.fresh.end);
    const Ints query = folding.query(row_of_lane), head = folding.head(task.head, row_of_lane);
    const Ints safe_head = per_lane([&](int, int any) RA_LAMBDA { return folding.has(any) ? any : 0; }, head);

    Sweep<kShape> sweep(keys_of_query, key_tiles, task.batch, query, rows.fresh_in_tile(), Share(row_tile, row_tiles));
    sweep.keep_part(split, splits);
    const QueryLanes<kPlain> query_lanes(rule, task.batch, safe_head, query);
    const auto is_mine = [&](int lane, int its_head)
                             RA_LAMBDA { return rows.fresh.contains(rows.first + lane) && folding.has(its_head); };
    const Floats previous_lse = per_lane(
        [&](int lane, int its_head, int its_query) RA_LAMBDA {
          return split == 0 && is_mine(lane, its_head) ? lse_so_far(task.batch, its_head, its_query) : -kInfinity;
        },
        head, query);

    for (int first_dimension = 0; first_dimension < head_dim; first_dimension += kShape.width) {
      WeightedSum<kDtype, kShape> out(first_dimension);
      OnlineSoftmax<kShape> softmax;
      attend(task, rows, sweep, query_lanes, softmax, out);

      const Floats totals = softmax.totals();
      const Mix mix(previous_lse, softmax.lse(totals));
      const Floats out_scale = totals == 0 ? 0.0f : mix.second_share * rule.kept_scale / totals;
      const int result_batch = task.batch * splits + split;
      out.store_rows(rows.fresh_in_tile(), [&](int row) RA_LAMBDA {
        const int its_head = of_lane(head, row), its_query = of_lane(query, row);
        const int64_t from = previous.out.offset(task.batch, its_query, its_head);
        const int64_t to = result.out.offset(result_batch, its_query, its_head);
        const int stored = folding.has(its_head) ? head_dim : 0;
        const int loaded = split == 0 && previous.out.exists() ? stored : 0;
        const float old_scale = of_lane(mix.first_share, row), new_scale = of_lane(out_scale, row);
        return [=, this](int dimension, Floats sum) RA_LAMBDA {
          const Floats old = previous.out.read_floats(from + dimension, loaded - dimension);
          result.out.template write<kDtype>(to + dimension, stored - dimension, old * old_scale + sum * new_scale);
        };
      });
      per_lane(
          [&](int lane, int its_head, int its_query, float lse) RA_LAMBDA {
            if (is_mine(lane, its_head)) result.lse.at(result_batch, its_head, its_query) = lse;
          },
          head, query, mix.lse);
    }
  }

  RA_INLINE float lse_so_far(int batch, int head, int query) const {
    if (previous.out.exists()) return previous.lse.at(batch, head, query);
    return sinks ? sinks[head] : -kInfinity;
  }

  RA_INLINE void attend(Task task, Placement rows, const Sweep<kShape>& sweep, const QueryLanes<kPlain>& query_lanes,
                        OnlineSoftmax<kShape>& softmax, WeightedSum<kDtype, kShape>& out) const {
    const int kv_head = folding.kv_head(task.head);
    const Matrix its_q = q.of(task.batch, task.head);
    const Matrix its_k = k.of(task.batch, kv_head), its_v = v.of(task.batch, kv_head);
    sweep.run(its_k, its_v, [&](const Columns<kShape>& columns) RA_LAMBDA {
      Tile<Fragment, kShape.rows, kShape.columns> scores;
      const auto each_of_scores = [&](auto&& body) RA_LAMBDA {
        unrolled<kShape.columns / kLanes>([&](int across) RA_LAMBDA {
          const KeyLanes<kPlain> key_lanes(rule, task.batch, tokens_from(columns.first + across * kLanes, keys));
          unrolled<kShape.rows / kFragmentRows>([&](int down) RA_LAMBDA {
            const Pairs<kPlain, Rows::kQueries> pairs{rule, query_lanes, key_lanes, down * kFragmentRows};
            body(scores[down][across], pairs);
          });
        });
      };

      mma_transposed<kDtype, kShape>(scores, its_q, rows.first, its_k, columns.first);
      each_of_scores([](Fragment& products, const auto& pairs)
                         RA_LAMBDA { pairs.score(products, [](int, Floats) {}); });
      if (columns.masked)
        each_fragment<kShape.rows, kShape.columns>(
            [&](int down, int across) RA_LAMBDA { columns.mask(scores[down][across], down, across, -kInfinity); });
      softmax.update(scores, [&](Floats factors) RA_LAMBDA { out.scale_rows(factors); });
      if (!kPlain && rule.drops())
        each_of_scores([](Fragment& weights, const auto& pairs) RA_LAMBDA {
          unrolled<kFragmentRows>([&](int row) RA_LAMBDA { weights[row] = pairs.kept(row) ? weights[row] : 0.0f; });
        });
      out.add(scores, its_v, columns.first);
    });
  }
};

// One sub-group merges all splits of 16 dimensions of one query, in a fixed order.
template <ra_dtype kDtype>
struct MergeSplitsKernel {
  OutAndLse parts, result;
  int head_dim, splits;

  RA_INLINE void operator()(Task task) const {
    const int pieces = ceil_div(head_dim, kLanes), query = task.tile / pieces, dimension = task.tile % pieces * kLanes;
    const int first_part = task.batch * splits;
    const auto lse_from = [&](int split) RA_LAMBDA {
      return per_lane([&](int lane) RA_LAMBDA {
        return split + lane < splits ? parts.lse.at(first_part + split + lane, task.head, query) : -kInfinity;
      });
    };

    Floats tops = on_all_lanes(std::numeric_limits<float>::lowest());
    for (int split = 0; split < splits; split += kLanes) tops = larger(tops, lse_from(split));
    const float top = max_of_lanes(tops);

    Floats totals{}, sum{};
    for (int split = 0; split < splits; split += kLanes) {
      const Floats weights = exp2((lse_from(split) - top) * kLog2E);
      totals += weights;
      unrolled<kLanes>([&](int lane) RA_LAMBDA {
        const int64_t from = parts.out.offset(first_part + split + lane, query, task.head) + dimension;
        sum += of_lane(weights, lane) * parts.out.read_floats(from, split + lane < splits ? head_dim - dimension : 0);
      });
    }

    const Floats total = on_all_lanes(sum_of_lanes(totals));
    const int64_t to = result.out.offset(task.batch, query, task.head) + dimension;
    result.out.template write<kDtype>(to, head_dim - dimension, total == 0 ? 0.0f : sum / total);
    per_lane(
        [&](int lane, float lse) RA_LAMBDA {
          if (lane == 0 && dimension == 0) result.lse.at(task.batch, task.head, query) = lse;
        },
        top + log2(total) * kLn2);
  }
};

}  // namespace ra::xmx
