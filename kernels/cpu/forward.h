// The forward pass. Queries lie along the vector lanes, so the softmax needs no step across lanes.
#pragma once

#include "forward_tasks.h"

namespace ra::cpu {

template <class Unit>
class Forward {
 public:
  static constexpr Blocks kBlocks = Unit::kBlocks;

  struct QueryLanes {
    OnlineSoftmax softmax;
    QueryTraits traits;
  };

  struct Workspace {
    Storage<kMaskTile, kRowStride> keys, values;
    Storage<kMaskTile, kPanel> scores;
    // Panel after panel, each [padded head_dim, kPanel].
    Storage<kBlocks.query_tile_floats / kPanel, kPanel> queries, sums;
    typename Unit::Columns value_columns;
    QueryLanes lanes[kBlocks.most_tile_queries / kPanel][kPanelVectors];
    PanelRows rows[kBlocks.most_tile_queries / kPanel];
    BlockView view;
  };

  Forward(const ForwardTasks& call, Workspace* workspaces) : call_(call), workspaces_(workspaces) {}

  RA_INLINE void operator()(int64_t task, int worker) const {
    Workspace& space = workspaces_[worker];
    const QueryTile tile = call_.tile(task);
    if (tile.rows == 0) return;
    const int panels = ceil_div(tile.rows, kPanel);
    const int block_keys = call_.keys_of_query.block_size(kBlocks.keys);
    [[maybe_unused]] const typename Unit::Claim claim{};
    for (int panel = 0; panel < panels; ++panel) start_panel(space, tile, panel);
    for (Range block = call_.block_from(tile, tile.keys.begin, block_keys), next; !block.empty(); block = next) {
      next = call_.block_from(tile, block.end, block_keys);
      const Token first_key{tile.batch, block.begin, tile.kv_head}, next_key{tile.batch, next.begin, tile.kv_head};
      Unit::read(call_.k, first_key, block.size(), space.keys.view());
      Unit::read(call_.v, first_key, block.size(), space.values.view());
      const auto values = space.value_columns.pack(space.values.view(), block.size(), call_.head_dim);
      Lookahead ahead(call_.k.memory(next_key, next.size()), call_.v.memory(next_key, next.size()));
      for (int panel = 0; panel < panels; ++panel) {
        space.rows[panel].template look_at<Unit::kStep>(call_.keys_of_query, block, space.view);
        if (!space.view.columns.empty()) attend(space, values, tile.batch, panel, ahead);
      }
    }
    for (int panel = 0; panel < panels; ++panel) finish_panel(space, tile, panel);
  }

 private:
  static_assert(kMaskTile >= kPanel, "the block of keys doubles as room for transposing a panel");

  RA_INLINE Panel panel_of(Panel all, int panel) const { return all.from(panel * padded(call_.head_dim)); }

  RA_INLINE void start_panel(Workspace& space, const QueryTile& tile, int panel) const {
    const int first_row = panel * kPanel, rows = least(kPanel, tile.rows - first_row), width = padded(call_.head_dim);
    const Rows queries = space.keys.view(), previous = space.values.view();
    const bool resumes = call_.state.previous.present();
    for (QueryLanes& lanes : space.lanes[panel]) lanes = {{Floats{}, splat(1.f)}, QueryTraits()};
    for (int row = 0; row < rows; ++row) {
      const Token query = tile.query(first_row + row);
      Unit::read(call_.q, query, queries.row(row));
      if (resumes) call_.state.previous.read(query, previous.row(row));
      QueryLanes& lanes = space.lanes[panel][row / kLanes];
      const int lane = row % kLanes;
      lanes.softmax.maximum[lane] = call_.state.first_lse(call_, query);
      if (call_.rule.plain) continue;
      const QueryTraits traits = call_.rule.traits(query);
      lanes.traits.slope[lane] = traits.slope[0];
      lanes.traits.position[lane] = traits.position[0];
      lanes.traits.stream[lane] = traits.stream[0];
    }
    space.rows[panel].start(call_.keys_of_query, tile.batch, rows,
                            [&](int row) RA_INLINE_LAMBDA { return tile.query(first_row + row).index; });
    clear_rows(queries, {rows, kPanel}, call_.head_dim);
    transpose(queries, panel_of(space.queries.view(), panel), kPanel, width / Unit::kPerCell);
    if (resumes) {
      clear_rows(previous, {rows, kPanel}, call_.head_dim);
      transpose(previous, panel_of(space.sums.view(), panel), kPanel, width);
    } else {
      clear_panel(panel_of(space.sums.view(), panel), {0, width});
    }
  }

  template <class Columns>
  RA_INLINE void attend(Workspace& space, Columns values, int batch, int panel, Lookahead& ahead) const {
    const Range keys = space.view.columns;
    const int packed_row = keys.begin - space.view.first;
    const Panel scores = space.scores.view(), sums = panel_of(space.sums.view(), panel);
    multiply<Unit>(scores, space.keys.view().from(packed_row), panel_of(space.queries.view(), panel), keys.size(),
                   call_.head_dim, call_.rule.product_scale, ahead);
    Floats shrink[kPanelVectors];
    for (int part = 0; part < kPanelVectors; ++part) {
      QueryLanes& lanes = space.lanes[panel][part];
      const Panel column = scores.from(0, part * kLanes);
      if (!call_.rule.plain) adjust(column, lanes.traits, batch, keys);
      if (space.view.masked) mask(column, space.view, part, keys);
      shrink[part] = to_weights(column, lanes.softmax, keys.size());
      if (call_.rule.drops()) drop(column, lanes.traits, batch, keys);
    }
    Unit::to_right(scores, keys.size());
    Unit::product(values.from(0, packed_row / Unit::kPerCell), scores, call_.head_dim, keys.size(), ahead,
                  [&, kept_scale = call_.rule.kept_scale](int row, int part, Floats sum) RA_INLINE_LAMBDA {
                    sums.vector(row, part) = sums.vector(row, part) * shrink[part] + sum * kept_scale;
                  });
  }

  RA_INLINE void adjust(Panel scores, const QueryTraits traits, int batch, Range keys) const {
    for (int key = keys.begin; key < keys.end; ++key) {
      Floats& score = scores.vector(key - keys.begin, 0);
      score = call_.rule.score(score, traits, splat(call_.rule.key_position(batch, key))).value;
    }
  }

  RA_INLINE static void mask(Panel scores, const BlockView& view, int part, Range keys) {
    for (int key = keys.begin; key < keys.end; ++key) {
      Floats& score = scores.vector(key - keys.begin, 0);
      score = view.select(part, key, score, splat(-kInfinity));
    }
  }

  // Returns the factor by which the earlier sums shrink.
  RA_INLINE static Floats to_weights(Panel scores, OnlineSoftmax& softmax, int keys) {
    Floats highest = softmax.maximum;
    int key = 0;
    for (; key + 4 <= keys; key += 4)  // a tree, since one chain would wait for each comparison
      highest = most(highest, most(most(scores.vector(key, 0), scores.vector(key + 1, 0)),
                                   most(scores.vector(key + 2, 0), scores.vector(key + 3, 0))));
    for (; key < keys; ++key) highest = most(highest, scores.vector(key, 0));
    const Floats shrink = softmax.raise_to(highest), shift = softmax.shift();
    Floats total{};
    for (key = 0; key < keys; ++key) total += scores.vector(key, 0) = exp(scores.vector(key, 0) - shift);
    softmax.total += total;
    return shrink;
  }

  // Dropout's scale is left for the sums: rounded with a weight of 1, it would spoil gradients that should cancel.
  RA_INLINE void drop(Panel weights, const QueryTraits traits, int batch, Range keys) const {
    for (int key = keys.begin; key < keys.end; ++key)
      weights.vector(key - keys.begin, 0) *= call_.rule.keep(traits, splat(call_.rule.key_position(batch, key)), 1.f);
  }

  RA_INLINE void finish_panel(Workspace& space, const QueryTile& tile, int panel) const {
    const Rows sums = space.values.view();
    transpose(panel_of(space.sums.view(), panel), sums, padded(call_.head_dim), kPanel);
    for (int row = 0; row < least(kPanel, tile.rows - panel * kPanel); ++row) {
      const OnlineSoftmax& softmax = space.lanes[panel][row / kLanes].softmax;
      const int lane = row % kLanes;
      call_.finish_row(tile, panel * kPanel + row, sums.row(row), softmax.normaliser()[lane], softmax.lse(lane));
    }
  }

  ForwardTasks call_;
  Workspace* workspaces_;
};

}  // namespace ra::cpu
