// The forward pass for few queries against many keys, as in decoding. Keys lie along the vector lanes.
#pragma once

#include "forward_tasks.h"

namespace ra::cpu {

class FewQueries {
 public:
  struct Query {
    OnlineSoftmax softmax;  // the same in all lanes
    LaneIntervals sees;
    QueryTraits traits;
    Floats shrink;
  };

  struct Workspace {
    Storage<kFewRowsKeyBlock, kRowStride> block;  // the keys, then the values: both would not fit L1
    Storage<kMaxHeadDim, kPanel> keys;
    Storage<kFewRows, kRowStride> queries, sums;
    Storage<kFewRows, kFewRowsKeyBlock> weights;
    Query rows[kFewRows];
  };

  FewQueries(const ForwardTasks& call, Workspace* workspaces) : call_(call), workspaces_(workspaces) {}

  RA_INLINE void operator()(int64_t task, int worker) const {
    Workspace& space = workspaces_[worker];
    const QueryTile tile = call_.tile(task);
    const Rows block = space.block.view(), sums = space.sums.view();
    start(space, tile);
    for (int first_key = tile.keys.begin; first_key < tile.keys.end; first_key += kFewRowsKeyBlock) {
      const Range keys{first_key, least(first_key + kFewRowsKeyBlock, tile.keys.end)};
      const Token first{tile.batch, first_key, tile.kv_head}, next{tile.batch, keys.end, tile.kv_head};
      Lookahead ahead(call_.v.memory(first, keys.size()),
                      call_.k.memory(next, least(kFewRowsKeyBlock, tile.keys.end - keys.end)));
      pack(call_.k, first, keys.size(), block, ahead);
      clear_rows(block, {keys.size(), kFewRowsKeyBlock}, call_.head_dim);
      multiply_keys(space, tile.rows, ahead);
      update_softmax(space, tile, keys);
      pack(call_.v, first, keys.size(), block, ahead);
      for (int column = 0; column < call_.head_dim; column += kPanel)
        product(space.weights.view(), block.from(0, column), tile.rows, keys.size(), ahead,
                [&](int row, int part, Floats sum) RA_INLINE_LAMBDA {
                  Floats& so_far = sums.from(row, column).vector(0, part);
                  so_far = so_far * space.rows[row].shrink + sum;
                });
    }
    for (int row = 0; row < tile.rows; ++row) {
      const OnlineSoftmax& softmax = space.rows[row].softmax;
      call_.finish_row(tile, row, sums.row(row), softmax.normaliser()[0], softmax.lse(0));
    }
  }

 private:
  static constexpr int kParts = kFewRowsKeyBlock / kLanes;

  RA_INLINE void start(Workspace& space, const QueryTile& tile) const {
    clear_rows(space.sums.view(), {0, tile.rows}, call_.head_dim);
    for (int row = 0; row < tile.rows; ++row) {
      const Token query = tile.query(row);
      call_.q.read(query, space.queries.view().row(row));
      if (call_.state.previous.present()) call_.state.previous.read(query, space.sums.view().row(row));
      const Range sees = intersect(tile.keys, call_.keys_of_query.of_row(tile.batch, query.index));
      space.rows[row] = {{splat(call_.state.first_lse(call_, query)), splat(1.f)},
                         {splat(sees.begin), splat(sees.end)},
                         call_.rule.traits(query),
                         Floats{}};
    }
  }

  // The products are too short to hide the memory's latency, so the packing fetches ahead too.
  RA_INLINE static void pack(const Tensor& tensor, Token token, int count, Rows block, Lookahead& ahead) {
    for (int row = 0; row < count; ++row, ++token.index) {
      ahead.fetch_a_row();
      tensor.read(token, block.row(row));
    }
  }

  RA_INLINE void multiply_keys(Workspace& space, int rows, Lookahead& ahead) const {
    for (int key = 0; key < kFewRowsKeyBlock; key += kPanel) {
      transpose(space.block.view().from(key), space.keys.view(), kPanel, padded(call_.head_dim));
      multiply(space.weights.view().from(0, key), space.queries.view(), space.keys.view(), rows, call_.head_dim,
               call_.rule.product_scale, ahead);
    }
  }

  RA_INLINE void update_softmax(Workspace& space, const QueryTile& tile, Range keys) const {
    const LaneRules& rule = call_.rule;
    Ints lane_index{};
    RA_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) lane_index[lane] = lane;
    Words positions[kParts] = {};
    for (int key = 0; !rule.plain && key < keys.size(); ++key)
      positions[key / kLanes][key % kLanes] = rule.key_position(tile.batch, keys.begin + key);

    for (int row = 0; row < tile.rows; ++row) {
      Query& query = space.rows[row];
      const auto weights = space.weights.view().from(row);
      Floats highest = query.softmax.maximum, total{};
      for (int part = 0; part < kParts; ++part) {
        const Floats score = rule.score(weights.vector(0, part), query.traits, positions[part]).value;
        weights.vector(0, part) = query.sees.select(lane_index + keys.begin + part * kLanes, score, splat(-kInfinity));
        highest = most(highest, weights.vector(0, part));
      }
      query.shrink = query.softmax.raise_to(most_of_lanes(highest));
      for (int part = 0; part < kParts; ++part) {
        total += weights.vector(0, part) = exp(weights.vector(0, part) - query.softmax.shift());
        if (rule.drops()) weights.vector(0, part) *= rule.keep(query.traits, positions[part]);
      }
      query.softmax.total += sum_of_lanes(total);
    }
  }

  ForwardTasks call_;
  Workspace* workspaces_;
};

}  // namespace ra::cpu
