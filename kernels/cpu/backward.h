// The backward pass. A task owns a tile of keys, which lie along the vector lanes, and walks over their queries.
//
// The tiles of one KV head all add to the same dq. Each walks from the last queries to the first, at least one step
// behind the tile before it. So the sums have one order on every run, and need no atomics and no copy per thread.
// Tasks are taken in order, so the one that is waited for has always been started.
#pragma once

#include "query_gradient.h"
#include "workers.h"

namespace ra::cpu {

struct BackwardTasks : Problem {
  Intervals queries_of_key;
  Tensor dout, dk, dv;
  const float *lse, *delta;
  QueryGradient dq;
  int tile_keys;
  bool accumulate;

  explicit BackwardTasks(const ra_backward_args& args)
      : Problem(args.block),
        queries_of_key(args.queries_of_key, keys, queries),
        dout(args.dout, head_dim),
        dk(args.dk, head_dim),
        dv(args.dv, head_dim),
        lse(args.lse),
        delta(args.delta),
        dq(args),
        tile_keys(tile_size(keys, kKeyTileFloats, kMaxKeyTile, args.block.threads)),
        accumulate(args.accumulate) {}

  int64_t tasks() const { return key_rows() * ceil_div(keys, tile_keys); }
};

class Backward {
 public:
  struct KeyLanes {
    LaneIntervals seen_by;
    Words position;
  };

  struct Workspace {
    Storage<kMaxKeyTile, kRowStride> key_rows;
    Storage<kKeyTileFloats / kPanel, kPanel> keys, values, dk, dv;  // panel after panel, each [padded head_dim, kPanel]
    Storage<kQueryBlock, kRowStride> queries, dout;
    Storage<kQueryBlock, kPanel> weights;
    Storage<kQueryBlock, kMaxKeyTile + kLineFloats> dscores;
    KeyLanes lanes[kMaxKeyTile / kPanel][kPanelVectors];
    TileSpan spans[kMaxKeyTile / kPanel];
  };

  // `steps_done` is one zero per task.
  Backward(const BackwardTasks& call, Workspace* workspaces, int64_t* steps_done)
      : call_(call), workspaces_(workspaces), steps_done_(steps_done) {}

  RA_INLINE void operator()(int64_t task, int worker) const {
    Workspace& space = workspaces_[worker];
    // Neighbouring tasks have different KV heads where they can, and then nobody waits.
    const int64_t key_row = task % call_.key_rows(), task_before = task - call_.key_rows();
    const Token first_key{int(key_row / call_.kv_heads), int(task / call_.key_rows()) * call_.tile_keys,
                          int(key_row % call_.kv_heads)};
    const int keys = least(call_.tile_keys, call_.keys - first_key.index), panels = ceil_div(keys, kPanel);
    const Range heads = call_.groups.heads_of(first_key.head);
    const Range visible = call_.queries_of_key.of_tile(first_key.batch, first_key.index, keys).visible;
    const int end_block = ceil_div(visible.end, kQueryBlock);
    int64_t step = int64_t(ceil_div(call_.queries, kQueryBlock) - end_block) * heads.size();
    publish(steps_done_[task], step);

    for (int panel = 0; panel < panels; ++panel) start_panel(space, first_key, keys, panel);
    for (int block = end_block - 1; block >= visible.begin / kQueryBlock; --block) {
      const Range queries = queries_of(block, visible);
      for (int head = heads.begin; head < heads.end; ++head) {
        const Token first_query{first_key.batch, queries.begin, head};
        const bool last_head = head + 1 == heads.end;
        const Range next_queries = queries_of(block - last_head, visible);
        const Token next{first_key.batch, next_queries.begin, last_head ? heads.begin : head + 1};
        Lookahead ahead(call_.dq.memory(first_query, queries.size()), call_.q.memory(next, next_queries.size()),
                        call_.dout.memory(next, next_queries.size()));
        const Range seen_keys = add_key_gradients(space, first_query, queries, panels, ahead);
        if (task_before >= 0) wait_until_above(steps_done_[task_before], step);
        add_query_gradient(space, first_query, queries.size(), intersect(seen_keys, {0, keys}), ahead);
        publish(steps_done_[task], ++step);
      }
    }
    publish(steps_done_[task], INT64_MAX);
    for (int panel = 0; panel < panels; ++panel) finish_panel(space, first_key, keys, panel);
  }

 private:
  static_assert(kQueryBlock >= kPanel, "the block of queries doubles as room for transposing a panel");
  using ScoreGradients = Matrix<kMaxKeyTile + kLineFloats>;

  RA_INLINE static Range queries_of(int block, Range visible) {
    return intersect(visible, {block * kQueryBlock, (block + 1) * kQueryBlock});
  }

  RA_INLINE Panel panel_of(Panel all, int panel) const { return all.from(panel * padded(call_.head_dim)); }

  RA_INLINE void start_panel(Workspace& space, Token first_key, int tile_keys, int panel) const {
    const int count = least(kPanel, tile_keys - panel * kPanel), width = padded(call_.head_dim);
    const Rows keys = space.key_rows.view().from(panel * kPanel), values = space.dout.view();
    first_key.index += panel * kPanel;
    call_.k.read(first_key, count, keys);
    call_.v.read(first_key, count, values);
    clear_rows(keys, {count, kPanel}, call_.head_dim);
    clear_rows(values, {count, kPanel}, call_.head_dim);
    transpose(keys, panel_of(space.keys.view(), panel), kPanel, width);
    transpose(values, panel_of(space.values.view(), panel), kPanel, width);
    clear_panel(panel_of(space.dk.view(), panel), {0, width});
    clear_panel(panel_of(space.dv.view(), panel), {0, width});
    space.spans[panel] = call_.queries_of_key.of_tile(first_key.batch, first_key.index, count);
    for (KeyLanes& lanes : space.lanes[panel]) lanes = KeyLanes();
    for (int key = 0; key < count; ++key) {
      KeyLanes& lanes = space.lanes[panel][key / kLanes];
      lanes.seen_by.set(key % kLanes, call_.queries_of_key.of_row(first_key.batch, first_key.index + key));
      lanes.position[key % kLanes] = call_.rule.key_position(first_key.batch, first_key.index + key);
    }
  }

  // Adds to dk and dv, and leaves the gradient of the scores for the keys of the tile that it returns.
  RA_INLINE Range add_key_gradients(Workspace& space, Token first_query, Range block, int panels,
                                    Lookahead& ahead) const {
    call_.q.read(first_query, block.size(), space.queries.view());
    call_.dout.read(first_query, block.size(), space.dout.view());
    Range seen_keys{panels * kPanel, 0};
    for (int panel = 0; panel < panels; ++panel) {
      const Range queries = intersect(block, space.spans[panel].visible);
      const ScoreGradients of_block = space.dscores.view().from(0, panel * kPanel);
      if (queries.empty()) {
        if (!seen_keys.empty()) clear_panel(of_block, {0, block.size()});
        continue;
      }
      seen_keys = {least(seen_keys.begin, panel * kPanel), (panel + 1) * kPanel};
      const int skipped = queries.begin - block.begin, count = queries.size(), head_dim = call_.head_dim;
      clear_panel(of_block, {0, skipped});
      clear_panel(of_block, {skipped + count, block.size()});

      const Rows q = space.queries.view().from(skipped), dout = space.dout.view().from(skipped);
      const Panel weights = space.weights.view();
      const ScoreGradients dscores = of_block.from(skipped);
      const Token query{first_query.batch, queries.begin, first_query.head};
      multiply(weights, q, panel_of(space.keys.view(), panel), count, head_dim, call_.rule.product_scale, ahead);
      multiply(dscores, dout, panel_of(space.values.view(), panel), count, head_dim, 1.f, ahead);
      if (call_.rule.plain)
        differentiate<true>(weights, dscores, space.lanes[panel], query, count);
      else
        differentiate<false>(weights, dscores, space.lanes[panel], query, count);
      if (space.spans[panel].needs_mask(queries.begin, queries.end))
        mask(weights, dscores, space.lanes[panel], queries);
      multiply_add(panel_of(space.dv.view(), panel), dout.transposed(), weights, head_dim, count, ahead);
      multiply_add(panel_of(space.dk.view(), panel), q.transposed(), dscores, head_dim, count, ahead);
    }
    return seen_keys;
  }

  // Turns scaled q.k into the weights of v, and dout.v into the gradient of scale * q.k.
  template <bool kPlain>
  RA_INLINE void differentiate(Panel weights, ScoreGradients dscores, const KeyLanes* lanes, Token query,
                               int count) const {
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
          const LaneRules::Score score = call_.rule.score(weight, traits, lanes[part].position);
          const Floats probability = exp(score.value - row_lse);
          const Floats keep = call_.rule.drops() ? call_.rule.keep(traits, lanes[part].position) : splat(1.f);
          dscore = probability * (dscore * keep - row_delta) * score.derivative;
          weight = probability * keep;
        }
      }
    }
  }

  // A selection and not a factor, since a masked pair's products may have overflowed.
  RA_INLINE static void mask(Panel weights, ScoreGradients dscores, const KeyLanes* lanes, Range queries) {
    for (int part = 0; part < kPanelVectors; ++part) {
      const LaneIntervals seen_by = lanes[part].seen_by;
      for (int row = 0; row < queries.size(); ++row) {
        weights.vector(row, part) = seen_by.select(queries.begin + row, weights.vector(row, part), Floats{});
        dscores.vector(row, part) = seen_by.select(queries.begin + row, dscores.vector(row, part), Floats{});
      }
    }
  }

  RA_INLINE void add_query_gradient(Workspace& space, Token first_query, int queries, Range keys,
                                    Lookahead& ahead) const {
    Floats* const dq = reinterpret_cast<Floats*>(call_.dq.of(first_query));
    const int row_vectors = padded(call_.head_dim) / kLanes;
    const int share = ceil_div(keys.size(), most(1, ceil_div(keys.size(), kKeysPerQueryGradient)));
    for (int key = keys.begin; key < keys.end; key += share)
      for (int column = 0; column < call_.head_dim; column += kPanel)
        product(space.dscores.view().from(0, key), space.key_rows.view().from(key, column), queries,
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
