// The forward pass for few queries against many keys, as in decoding. Keys lie along the vector lanes.
#pragma once

#include "forward_tasks.h"

namespace ra::cpu {

class FewQueries {
 public:
  static constexpr Blocks kBlocks = VectorUnit::kBlocks;

  struct Query {
    OnlineSoftmax softmax;  // the same in all lanes
    QueryTraits traits;
    Floats shrink;
  };

  struct Workspace {
    Storage<kFewRowsKeyBlock, kRowStride> block;  // the keys, then the values: both would not fit L1
    Storage<kMaxHeadDim, kPanel> keys;
    Storage<kFewRows, kRowStride> queries, sums;
    Storage<kFewRows, kFewRowsKeyBlock> weights;
    Query rows[kFewRows];
    PanelRows panel;
    BlockView view;
  };

  FewQueries(const ForwardTasks& call, Workspace* workspaces) : call_(call), workspaces_(workspaces) {}

  RA_INLINE void operator()(int64_t task, int worker) const {
    Workspace& space = workspaces_[worker];
    const QueryTile tile = call_.tile(task);
    const Rows block = space.block.view(), sums = space.sums.view();
    if (tile.rows == 0) return;
    start(space, tile);
    for (Range keys = call_.block_from(tile, tile.keys.begin, kFewRowsKeyBlock), next; !keys.empty(); keys = next) {
      next = call_.block_from(tile, keys.end, kFewRowsKeyBlock);
      space.panel.look_at<VectorUnit::kStep>(call_.keys_of_query, keys, space.view);
      if (space.view.columns.empty()) continue;
      const Token first{tile.batch, keys.begin, tile.kv_head};
      Lookahead ahead(call_.v.memory(first, keys.size()),
                      call_.k.memory({tile.batch, next.begin, tile.kv_head}, next.size()));
      pack(call_.k, first, keys.size(), block, ahead);
      clear_rows(block, {keys.size(), kFewRowsKeyBlock}, call_.head_dim);
      multiply_keys(space, tile.rows, ahead);
      update_softmax(space, tile, keys);
      pack(call_.v, first, keys.size(), block, ahead);
      for (int column = 0; column < call_.head_dim; column += kPanel)
        VectorUnit::product(space.weights.view(), block.from(0, column), tile.rows, keys.size(), ahead,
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
  static_assert(kFewRows <= kPanel && kFewRowsKeyBlock == kWordBits, "a row sees a block by one word of a panel");
  static constexpr int kParts = kFewRowsKeyBlock / kLanes;

  RA_INLINE void start(Workspace& space, const QueryTile& tile) const {
    clear_rows(space.sums.view(), {0, tile.rows}, call_.head_dim);
    for (int row = 0; row < tile.rows; ++row) {
      const Token query = tile.query(row);
      call_.q.read(query, space.queries.view().row(row));
      if (call_.state.previous.present()) call_.state.previous.read(query, space.sums.view().row(row));
      space.rows[row] = {{splat(call_.state.first_lse(call_, query)), splat(1.f)}, call_.rule.traits(query), Floats{}};
    }
    space.panel.start(call_.keys_of_query, tile.batch, tile.rows,
                      [&](int row) RA_INLINE_LAMBDA { return tile.query(row).index; });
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
      multiply<VectorUnit>(space.weights.view().from(0, key), space.queries.view(), space.keys.view(), rows,
                           call_.head_dim, call_.rule.product_scale, ahead);
    }
  }

  RA_INLINE void update_softmax(Workspace& space, const QueryTile& tile, Range keys) const {
    const LaneRules& rule = call_.rule;
    const BlockView& view = space.view;
    const uint32_t in_block = ~0u >> (kWordBits - keys.size());
    Words lane_bit{};
    RA_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) lane_bit[lane] = 1u << lane;
    Words positions[kParts] = {};
    for (int key = 0; !rule.plain && key < keys.size(); ++key)
      positions[key / kLanes][key % kLanes] = rule.key_position(tile.batch, keys.begin + key);

    for (int row = 0; row < tile.rows; ++row) {
      Query& query = space.rows[row];
      const auto weights = space.weights.view().from(row);
      const uint32_t seen = view.masked ? view.bits[row / kLanes][0][row % kLanes] & in_block : in_block;
      Floats highest = query.softmax.maximum, total{};
      for (int part = 0; part < kParts; ++part) {
        const Floats score = rule.score(weights.vector(0, part), query.traits, positions[part]).value;
        weights.vector(0, part) = (lane_bit & seen >> part * kLanes) != 0 ? score : splat(-kInfinity);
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
