// The backward pass. A task owns a tile of keys, which lie along the vector lanes, and walks over their queries.
//
// The tiles of one KV head all add to the same dq. Each walks from the last queries to the first, at least one step
// behind all tiles before it. So the sums have one order on every run, and need no atomics and no copy per thread.
// Tasks are taken in order, so one that is waited for has always been started.
#pragma once

#include "query_gradient.h"
#include "workers.h"

namespace ra::cpu {

struct BackwardTasks : Problem {
  Visibility queries_of_key;
  Tensor dout, dk, dv;
  const float *lse, *delta;
  QueryGradient dq;
  int tile_keys;
  bool accumulate;

  BackwardTasks(const ra_backward_args& args, Blocks blocks)
      : Problem(args.block),
        queries_of_key{{args.queries_of_key, keys, queries}, TileMask(args.query_tiles)},
        dout(args.dout, head_dim),
        dk(args.dk, head_dim),
        dv(args.dv, head_dim),
        lse(args.lse),
        delta(args.delta),
        dq(args),
        tile_keys(tile_size(keys, blocks.key_tile_floats, blocks.most_tile_keys, args.block.threads)),
        accumulate(args.accumulate) {}

  int64_t tasks() const { return key_rows() * ceil_div(keys, tile_keys); }
};

template <class Unit>
class Backward {
 public:
  static constexpr Blocks kBlocks = Unit::kBlocks;
  static constexpr int kPanels = kBlocks.most_tile_keys / kPanel, kPanelCells = kPanel / Unit::kPerCell;
  static constexpr int kMostQueries = round_up(kBlocks.queries, kMaskTile / 2);

  struct Workspace {
    Storage<kPanels * kPanelCells, kRowStride> keys_for_dq;
    Storage<kMostQueries, kPanels * kPanelCells + kLineFloats> dscores_for_dq;
    // Panel after panel, each [padded head_dim, kPanel].
    Storage<kBlocks.key_tile_floats / kPanel, kPanel> keys, values, dk, dv;
    Storage<kMostQueries, kRowStride> queries, dout;
    Storage<kMostQueries, kPanel> weights, dscores;
    typename Unit::Columns query_columns, dout_columns;
    Words positions[kPanels][kPanelVectors];
    PanelRows rows[kPanels];
    BlockView view;
  };

  // `steps_done` is one zero per task.
  Backward(const BackwardTasks& call, Workspace* workspaces, int64_t* steps_done)
      : call_(call), workspaces_(workspaces), steps_done_(steps_done) {}

  RA_INLINE void operator()(int64_t task, int worker) const {
    Workspace& space = workspaces_[worker];
    // Neighbouring tasks have different KV heads where they can, and then nobody waits.
    const int64_t key_row = task % call_.key_rows();
    const Token first_key{int(key_row / call_.kv_heads), int(task / call_.key_rows()) * call_.tile_keys,
                          int(key_row % call_.kv_heads)};
    const int keys = least(call_.tile_keys, call_.keys - first_key.index), panels = ceil_div(keys, kPanel);
    const Range heads = call_.groups.heads_of(first_key.head);
    const Range rows{first_key.index, first_key.index + keys};
    const Range visible = call_.queries_of_key.extent(first_key.batch, rows);
    const int block_queries = call_.queries_of_key.block_size(kBlocks.queries);
    const auto block_before = [&](int end) RA_INLINE_LAMBDA {
      end = call_.queries_of_key.skip_back(first_key.batch, rows, end);
      return Range{most(visible.begin, (end - 1) / block_queries * block_queries), end};
    };
    const auto first_step = [&](Range block) RA_INLINE_LAMBDA {
      return block.empty() ? kAllSteps
                           : int64_t((call_.queries - 1) / block_queries - block.begin / block_queries) * heads.size();
    };
    Range block = block_before(visible.end);
    publish(steps_done_[task], first_step(block));

    [[maybe_unused]] const typename Unit::Claim claim{};
    for (int panel = 0; panel < panels; ++panel) start_panel(space, first_key, keys, panel);
    for (int64_t oldest = key_row; !block.empty();) {
      const Range next_block = block_before(block.begin);
      int64_t step = first_step(block);
      for (int head = heads.begin; head < heads.end; ++head) {
        const Token first_query{first_key.batch, block.begin, head};
        const bool last_head = head + 1 == heads.end;
        const Range next_queries = last_head ? next_block : block;
        const Token next{first_key.batch, next_queries.begin, last_head ? heads.begin : head + 1};
        Lookahead ahead(call_.dq.memory(first_query, block.size()), call_.q.memory(next, next_queries.size()),
                        call_.dout.memory(next, next_queries.size()));
        const Range seen_keys = add_key_gradients(space, first_query, block, panels, ahead);
        wait_for_turn(oldest, task, step);
        add_query_gradient(space, first_query, block.size(), intersect(seen_keys, {0, keys}), ahead);
        publish(steps_done_[task], last_head ? first_step(next_block) : ++step);
      }
      block = next_block;
    }
    for (int panel = 0; panel < panels; ++panel) finish_panel(space, first_key, keys, panel);
  }

 private:
  static_assert(kMostQueries >= kPanel, "the block of queries doubles as room for transposing a panel");
  static constexpr int64_t kAllSteps = INT64_MAX;

  // `oldest` is the first task of this KV head that is not known to have finished.
  RA_INLINE void wait_for_turn(int64_t& oldest, int64_t task, int64_t step) const {
    for (int64_t earlier = oldest; earlier < task; earlier += call_.key_rows())
      if (wait_until_above(steps_done_[earlier], step) == kAllSteps && earlier == oldest) oldest += call_.key_rows();
  }

  RA_INLINE Panel panel_of(Panel all, int panel) const { return all.from(panel * padded(call_.head_dim)); }

  RA_INLINE void start_panel(Workspace& space, Token first_key, int tile_keys, int panel) const {
    const int count = least(kPanel, tile_keys - panel * kPanel), width = padded(call_.head_dim);
    const Rows keys = space.queries.view(), values = space.dout.view();
    first_key.index += panel * kPanel;
    Unit::read(call_.k, first_key, count, keys);
    Unit::read(call_.v, first_key, count, values);
    clear_rows(keys, {count, kPanel}, call_.head_dim);
    clear_rows(values, {count, kPanel}, call_.head_dim);
    transpose(keys, panel_of(space.keys.view(), panel), kPanel, width / Unit::kPerCell);
    transpose(values, panel_of(space.values.view(), panel), kPanel, width / Unit::kPerCell);
    Unit::lanes_to_right(keys, space.keys_for_dq.view().from(panel * kPanelCells), call_.head_dim);
    clear_panel(panel_of(space.dk.view(), panel), {0, width});
    clear_panel(panel_of(space.dv.view(), panel), {0, width});
    space.rows[panel].start(call_.queries_of_key, first_key.batch, count,
                            [&](int key) RA_INLINE_LAMBDA { return first_key.index + key; });
    for (int key = 0; key < kPanel; ++key)
      space.positions[panel][key / kLanes][key % kLanes] =
          key < count ? call_.rule.key_position(first_key.batch, first_key.index + key) : 0;
  }

  // Adds to dk and dv, and leaves the gradient of the scores for the keys of the tile that it returns.
  RA_INLINE Range add_key_gradients(Workspace& space, Token first_query, Range block, int panels,
                                    Lookahead& ahead) const {
    const int head_dim = call_.head_dim;
    const Rows q = space.queries.view(), dout = space.dout.view();
    const Panel weights = space.weights.view(), dscores = space.dscores.view();
    Unit::read(call_.q, first_query, block.size(), q);
    Unit::read(call_.dout, first_query, block.size(), dout);
    const auto q_columns = space.query_columns.pack(q, block.size(), head_dim);
    const auto dout_columns = space.dout_columns.pack(dout, block.size(), head_dim);
    Range seen_keys{panels * kPanel, 0};
    for (int panel = 0; panel < panels; ++panel) {
      space.rows[panel].template look_at<Unit::kStep>(call_.queries_of_key, block, space.view);
      const Range queries = space.view.columns;
      if (queries.empty()) {
        if (!seen_keys.empty()) keep_for_dq(space, panel, {}, block.size());
        continue;
      }
      seen_keys = {least(seen_keys.begin, panel * kPanel), (panel + 1) * kPanel};
      const int skipped = queries.begin - block.begin, count = queries.size();
      const Token query{first_query.batch, queries.begin, first_query.head};
      multiply<Unit>(weights, q.from(skipped), panel_of(space.keys.view(), panel), count, head_dim,
                     call_.rule.product_scale, ahead);
      multiply<Unit>(dscores, dout.from(skipped), panel_of(space.values.view(), panel), count, head_dim, 1.f, ahead);
      if (call_.rule.plain)
        differentiate<true>(weights, dscores, space.positions[panel], query, count);
      else
        differentiate<false>(weights, dscores, space.positions[panel], query, count);
      if (space.view.masked) mask(weights, dscores, space.view, queries);
      keep_for_dq(space, panel, {skipped, skipped + count}, block.size());
      Unit::to_right(weights, count);
      Unit::to_right(dscores, count);
      const int cell = skipped / Unit::kPerCell;
      multiply_add<Unit>(panel_of(space.dv.view(), panel), dout_columns.from(0, cell), weights, head_dim, count, ahead);
      multiply_add<Unit>(panel_of(space.dk.view(), panel), q_columns.from(0, cell), dscores, head_dim, count, ahead);
    }
    return seen_keys;
  }

  // The panel's gradients of the scores are those of the block's rows `seen`. The other rows get zeros.
  RA_INLINE static void keep_for_dq(Workspace& space, int panel, Range seen, int rows) {
    const auto kept = space.dscores_for_dq.view().from(0, panel * kPanelCells);
    for (int row = 0; row < rows; ++row)
      if (seen.contains(row))
        Unit::lanes_to_left(space.dscores.view().row(row - seen.begin), kept.row(row));
      else
        for (int part = 0; part < kPanelCells / kLanes; ++part) kept.vector(row, part) = Floats{};
  }

  // Turns scaled q.k into the weights of v, and dout.v into the gradient of scale * q.k.
  template <bool kPlain>
  RA_INLINE void differentiate(Panel weights, Panel dscores, const Words* positions, Token query, int count) const {
    const float *lse = call_.lse + call_.row_of(query), *delta = call_.delta + call_.row_of(query);
    for (int row = 0; row < count; ++row, ++query.index) {
      const Floats row_lse = splat(lse[row]), row_delta = splat(delta[row]);
      const QueryTraits traits = kPlain ? QueryTraits{} : call_.rule.traits(query);
      RA_UNROLL
      for (int part = 0; part < kPanelVectors; ++part) {
        Floats &weight = weights.vector(row, part), &dscore = dscores.vector(row, part);
        if constexpr (kPlain) {
          const Floats probability = exp(weight - row_lse);
          dscore = probability * (dscore - row_delta);
          weight = probability;
        } else {
          const LaneRules::Score score = call_.rule.score(weight, traits, positions[part]);
          const Floats probability = exp(score.value - row_lse);
          const Floats keep = call_.rule.drops() ? call_.rule.keep(traits, positions[part]) : splat(1.f);
          dscore = probability * (dscore * keep - row_delta) * score.derivative;
          weight = probability * keep;
        }
      }
    }
  }

  // A selection and not a factor, since a masked pair's products may have overflowed.
  RA_INLINE static void mask(Panel weights, Panel dscores, const BlockView& view, Range queries) {
    for (int part = 0; part < kPanelVectors; ++part)
      for (int row = 0; row < queries.size(); ++row) {
        weights.vector(row, part) = view.select(part, queries.begin + row, weights.vector(row, part), Floats{});
        dscores.vector(row, part) = view.select(part, queries.begin + row, dscores.vector(row, part), Floats{});
      }
  }

  RA_INLINE void add_query_gradient(Workspace& space, Token first_query, int queries, Range keys,
                                    Lookahead& ahead) const {
    Floats* const dq = reinterpret_cast<Floats*>(call_.dq.of(first_query));
    const int row_vectors = padded(call_.head_dim) / kLanes;
    const int shares = most(1, ceil_div(keys.size(), kBlocks.keys_per_query_gradient));
    const int share = round_up(ceil_div(keys.size(), shares), Unit::kStep);
    for (int key = keys.begin; key < keys.end; key += share)
      for (int column = 0; column < call_.head_dim; column += kPanel)
        Unit::product(space.dscores_for_dq.view().from(0, key / Unit::kPerCell),
                      space.keys_for_dq.view().from(key / Unit::kPerCell, column), queries,
                      least(share, keys.end - key), ahead, [=](int row, int part, Floats sum) RA_INLINE_LAMBDA {
                        dq[row * row_vectors + column / kLanes + part] += sum;
                      });
  }

  RA_INLINE void finish_panel(Workspace& space, Token key, int tile_keys, int panel) const {
    const Rows dk = space.queries.view(), dv = space.dout.view();
    transpose(panel_of(space.dk.view(), panel), dk, padded(call_.head_dim), kPanel);
    transpose(panel_of(space.dv.view(), panel), dv, padded(call_.head_dim), kPanel);
    key.index += panel * kPanel;
    for (int row = 0; row < least(kPanel, tile_keys - panel * kPanel); ++row, ++key.index) {
      store(call_.dk, key, dk.row(row), call_.rule.scale);
      store(call_.dv, key, dv.row(row), 1.f);
    }
  }

  RA_INLINE void store(const Tensor& target, Token key, const float* row, float factor) const {
    if (call_.accumulate)
      target.add(key, row, factor);
    else
      target.write(key, row, factor);
  }

  BackwardTasks call_;
  Workspace* workspaces_;
  int64_t* steps_done_;
};

}  // namespace ra::cpu
