// The passes on the host: which kernels to launch, over which scratch memory.
#pragma once

#include <type_traits>

#include "backward_kernels.h"
#include "forward_kernels.h"
#include "operands.h"

namespace ra::xmx {

inline bool has_narrow_heads(const ra_block& block) { return block.head_dim <= kNarrowHeads.forward.width; }
inline TileShapes shapes_of(const ra_block& block) { return has_narrow_heads(block) ? kNarrowHeads : kWideHeads; }

inline void check_dtype(const ra_block& block) {
  require(block.q.dtype != RA_FLOAT32, "q has dtype float32; it must be bfloat16 or float16");
}

// Calls body<dtype>().
template <class Body>
void with_dtype(const ra_block& block, Body&& body) {
  check_dtype(block);
  if (block.q.dtype == RA_BFLOAT16) return body.template operator()<RA_BFLOAT16>();
  body.template operator()<RA_FLOAT16>();
}

// Calls body<dtype, shapes, whether the scores are plain>().
template <class Body>
void with_variant(const ra_block& block, Body&& body) {
  with_dtype(block, [&]<ra_dtype kDtype>() {
    const auto with_shapes = [&]<TileShapes kShapes>() {
      if (is_plain(block.scores)) return body.template operator()<kDtype, kShapes, true>();
      body.template operator()<kDtype, kShapes, false>();
    };
    if (has_narrow_heads(block)) return with_shapes.template operator()<kNarrowHeads>();
    with_shapes.template operator()<kWideHeads>();
  });
}

inline View contiguous_floats(void* data, const ra_block& block) {
  const int64_t token_stride = block.heads * block.head_dim;
  return {{data, block.queries * token_stride, token_stride, block.head_dim, RA_FLOAT32}};
}

inline PerQuery per_query(const float* data, const ra_block& block) {
  return {const_cast<float*>(data), int(block.heads), int(block.queries)};
}

inline Grid grid_of_queries(const ra_block& block) { return {int(block.batch), int(block.heads), int(block.queries)}; }

class ForwardPass {
 public:
  ForwardPass(const ra_forward_args& args, Scratch& scratch)
      : args_(args),
        block_(args.block),
        shape_(shapes_of(block_).forward),
        folding_(query_heads(block_, folds() ? int(block_.group) : 1)),
        q_(block_, block_.q, block_.queries, folding_, shape_.rows, scratch),
        k_(block_, block_.k, block_.keys, kv_heads(block_), shape_.columns, scratch),
        v_(block_, block_.v, block_.keys, kv_heads(block_), shape_.columns, scratch),
        row_tiles_(ceil_div(int(block_.queries) * folding_.heads_per_query, shape_.rows)),
        heads_(int(folding_.folded() ? block_.kv_heads : block_.heads)) {
    const int64_t sub_groups = block_.batch * heads_ * row_tiles_;
    splits_ = int(most<int64_t>(least(kSubGroupsToFill / sub_groups, block_.keys / kLeastKeysPerSplit), 1));
    if (splits_ == 1) return;
    const int64_t rows = splits_ * block_.batch * block_.heads * block_.queries;
    parts_.out = contiguous_floats(scratch.take<float>(rows * block_.head_dim), block_);
    parts_.lse = per_query(scratch.take<float>(rows), block_);
  }

  void run() const {
    const int batch = int(block_.batch), queries = int(block_.queries), head_dim = int(block_.head_dim);
    const OutAndLse previous = {{args_.previous}, per_query(args_.lse, block_)}, result = {{args_.out}, previous.lse};
    const ForwardProblem problem = {.q = q_.make_ready(),
                                    .k = k_.make_ready(),
                                    .v = v_.make_ready(),
                                    .keys_of_query = {block_.keys_of_query, block_.queries, block_.keys},
                                    .key_tiles = TileMask(args_.key_tiles),
                                    .rule = ScoreRules(block_),
                                    .folding = folding_,
                                    .previous = previous,
                                    .sinks = block_.scores.sinks,
                                    .result = splits_ > 1 ? parts_ : result,
                                    .queries = queries,
                                    .keys = int(block_.keys),
                                    .head_dim = head_dim,
                                    .row_tiles = row_tiles_,
                                    .splits = splits_};
    with_variant(block_, [&]<ra_dtype kDtype, TileShapes kShapes, bool kPlain>() {
      launch_with_all_registers(block_.stream, {batch, heads_, row_tiles_ * splits_},
                                ForwardKernel<kDtype, kShapes.forward, kPlain>{problem});
      if (splits_ > 1)
        launch(block_.stream, {batch, int(block_.heads), queries * ceil_div(head_dim, kLanes)},
               MergeSplitsKernel<kDtype>{parts_, result, head_dim, splits_});
    });
  }

 private:
  // Not when most rows would be for heads that lie on other ranks.
  bool folds() const { return block_.queries <= kFewQueries && block_.group <= most<int64_t>(block_.heads, kLanes); }

  const ra_forward_args& args_;
  const ra_block& block_;
  TileShape shape_;
  Folding folding_;
  PreparedOperand q_, k_, v_;
  int row_tiles_, heads_, splits_;
  OutAndLse parts_{};
};

class BackwardPass {
 public:
  BackwardPass(const ra_backward_args& args, Scratch& scratch)
      : args_(args),
        block_(args.block),
        shapes_(shapes_of(block_)),
        q_(block_, block_.q, block_.queries, query_heads(block_), least_queries(), scratch),
        k_(block_, block_.k, block_.keys, kv_heads(block_), least_keys(), scratch),
        v_(block_, block_.v, block_.keys, kv_heads(block_), least_keys(), scratch),
        dout_(block_, args.dout, block_.queries, query_heads(block_), least_queries(), scratch) {}

  void run() const {
    const int batch = int(block_.batch), queries = int(block_.queries), keys = int(block_.keys);
    const BackwardProblem problem = {.q = q_.make_ready(),
                                     .k = k_.make_ready(),
                                     .v = v_.make_ready(),
                                     .dout = dout_.make_ready(),
                                     .keys_of_query = {block_.keys_of_query, queries, keys},
                                     .queries_of_key = {args_.queries_of_key, keys, queries},
                                     .key_tiles = TileMask(args_.key_tiles),
                                     .query_tiles = TileMask(args_.query_tiles),
                                     .rule = ScoreRules(block_),
                                     .groups = HeadGroups(block_),
                                     .lse = per_query(args_.lse, block_),
                                     .delta = per_query(args_.delta, block_),
                                     .dq_sum = contiguous_floats(args_.query_state, block_),
                                     .dk = {args_.dk},
                                     .dv = {args_.dv},
                                     .queries = queries,
                                     .keys = keys,
                                     .head_dim = int(block_.head_dim),
                                     .accumulate = args_.accumulate != 0};
    with_variant(block_, [&]<ra_dtype kDtype, TileShapes kShapes, bool kPlain>() {
      launch_with_all_registers(block_.stream,
                                {batch, int(block_.kv_heads), ceil_div(keys, kShapes.key_gradients.rows)},
                                KeyGradientsKernel<kDtype, kShapes.key_gradients, kPlain>{problem});
      launch_with_all_registers(block_.stream,
                                {batch, int(block_.heads), ceil_div(queries, kShapes.query_gradient.rows)},
                                QueryGradientKernel<kDtype, kShapes.query_gradient, kPlain>{problem});
    });
  }

 private:
  int least_queries() const { return most(shapes_.query_gradient.rows, shapes_.key_gradients.columns); }
  int least_keys() const { return most(shapes_.query_gradient.columns, shapes_.key_gradients.rows); }

  const ra_backward_args& args_;
  const ra_block& block_;
  TileShapes shapes_;
  PreparedOperand q_, k_, v_, dout_;
};

inline void start_backward(const ra_backward_args& args) {
  const ra_block& block = args.block;
  with_dtype(block, [&]<ra_dtype kDtype>() {
    launch(block.stream, grid_of_queries(block),
           BackwardStartKernel<kDtype>{.out = {args.out},
                                       .dout = {args.dout},
                                       .dq_sum = contiguous_floats(args.query_state, block),
                                       .dlse = per_query(args.dlse, block),
                                       .delta = per_query(args.delta, block),
                                       .head_dim = int(block.head_dim)});
  });
}

inline void finish_backward(const ra_backward_args& args) {
  const ra_block& block = args.block;
  with_dtype(block, [&]<ra_dtype kDtype>() {
    launch(block.stream, grid_of_queries(block),
           BackwardFinishKernel<kDtype>{.dq_sum = contiguous_floats(args.query_state, block),
                                        .dq = {args.dq},
                                        .scale = float(block.scores.scale),
                                        .head_dim = int(block.head_dim)});
  });
}

}  // namespace ra::xmx
