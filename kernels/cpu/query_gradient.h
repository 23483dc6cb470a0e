// The fp32 sum of dq over all blocks of keys, and the passes that start and finish it.
#pragma once

#include "problem.h"

namespace ra::cpu {

// [batch, heads, queries, padded head_dim], still without the factor `scale`.
struct QueryGradient : Shape {
  float* sums;

  explicit QueryGradient(const ra_backward_args& args)
      : Shape(args.block), sums(static_cast<float*>(args.query_state)) {}

  int64_t bytes() const { return rows() * padded(head_dim) * int64_t(sizeof(float)); }
  RA_INLINE float* of(Token query) const { return sums + row_of(query) * padded(head_dim); }

  RA_INLINE MemoryRows memory(Token first, int count) const {
    const int row_bytes = padded(head_dim) * sizeof(float);
    return {reinterpret_cast<uint64_t>(of(first)), row_bytes, row_bytes, count};
  }
};

class BackwardStart {
 public:
  explicit BackwardStart(const ra_backward_args& args)
      : dq_(args), out_(args.out, dq_.head_dim), dout_(args.dout, dq_.head_dim), dlse_(args.dlse), delta_(args.delta) {}

  RA_INLINE void operator()(int64_t task, int) const {
    dq_.for_each_row(task, [&](Token query) RA_INLINE_LAMBDA {
      Storage<2, kRowStride> storage;
      const Rows rows = storage.view();
      out_.read(query, rows.row(0));
      dout_.read(query, rows.row(1));
      Floats sum{};
      for (int part = 0; part * kLanes < dq_.head_dim; ++part) sum += rows.vector(0, part) * rows.vector(1, part);
      const int64_t row = dq_.row_of(query);
      delta_[row] = sum_of_lanes(sum)[0] - (dlse_ ? dlse_[row] : 0.f);
      clear_rows({dq_.of(query)}, {0, 1}, dq_.head_dim);
    });
  }

 private:
  QueryGradient dq_;
  Tensor out_, dout_;
  const float* dlse_;
  float* delta_;
};

class BackwardFinish {
 public:
  explicit BackwardFinish(const ra_backward_args& args)
      : sums_(args), dq_(args.dq, sums_.head_dim), scale_(float(args.block.scores.scale)) {}

  RA_INLINE void operator()(int64_t task, int) const {
    sums_.for_each_row(task, [&](Token query) RA_INLINE_LAMBDA { dq_.write(query, sums_.of(query), scale_); });
  }

 private:
  QueryGradient sums_;
  Tensor dq_;
  float scale_;
};

}  // namespace ra::cpu
