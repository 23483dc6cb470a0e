// The end of a forward item: its rows are merged into the running state.
#pragma once

#include "forward_producer.h"
#include "rows.h"
#include "softmax.h"

namespace ra::hopper::forward {

// What a thread's row of the tile stands for. One that stands for nothing acts as the tile's first, and is not stored.
struct Row {
  int query, head;
  bool exists;

  RA_INLINE Row(const ForwardParams& params, const Item& item, int group, int row) {
    const uint32_t index = group * kGroupRows + row_in_group(row);
    const int offset = index / params.tile_heads;
    query = item.first_query + offset;
    head = item.heads.begin + index % params.tile_heads;
    exists = offset < params.tile_queries && query < params.sizes.queries && head < item.heads.end;
    if (!exists) query = item.first_query, head = item.heads.begin;
  }
};

// Brings a row's earlier state into L2 while the item runs.
RA_INLINE void prefetch_state(const ForwardParams& params, int batch, Row row) {
  constexpr int kLineFloats = 32;
  const ra_tensor& previous = params.state.previous;
  if (!previous.data) return;
  const float* start = elements_at<float>(previous, row_offset(previous, batch, row.query, row.head));
  RA_UNROLL for (int line = 0; line * kLineFloats < kValueDim; line += kRowLanes) {
    const int column = (line + lane_index() % kRowLanes) * kLineFloats;
    if (column < params.sizes.value_dim) ptx::prefetch_line(start + column);
  }
  ptx::prefetch_line(params.state.lse + statistic_offset(params.sizes, batch, row.query, row.head));
}

// Making one starts the loads of a row's earlier state, which can then run beside the item's last product.
class RowResult {
 public:
  RA_INLINE RowResult(const ForwardParams& params, const Item& item, int group, int row, const OnlineSoftmax& softmax)
      : params_(params),
        row_(row),
        place_(params, item, group, row),
        batch_(item.part * params.sizes.batch + item.batch),
        maximum_(softmax.maximum(row)),
        sum_(softmax.sum(row)),
        columns_(place_.exists && !(params.in_place && sum_ == 0) ? params.sizes.value_dim : 0) {
    const ra_tensor& previous = params.state.previous;
    earlier_lse_ = columns_ ? earlier_lse(params.state, lse_offset(), place_.head) : 0;
    earlier_.load(elements_at<float>(previous, offset_in(previous)), previous.data ? columns_ : 0);
  }

  RA_INLINE void merge_and_store(Accumulator<kValueDim>& out) const {
    const RunningState& state = params_.state;
    const Merge merge(earlier_lse_, maximum_, sum_);
    const float factor = kGeneral ? merge.newer_factor * params_.rules.kept_scale : merge.newer_factor;
    auto merged = RowQuads<kValueDim>::of(out, row_);
    RA_UNROLL for (int index = 0; index < merged.kCount; ++index) {
      merged.quads[index] = earlier_.quads[index] * merge.earlier_factor + merged.quads[index] * factor;
    }
    merged.store(state.out, offset_in(state.out), columns_);
    sync_warp();  // all lanes of the row have read the old lse
    if (columns_ && first_column() == 0) state.lse[lse_offset()] = merge.lse;
  }

 private:
  RA_INLINE int64_t offset_in(const ra_tensor& tensor) const {
    return row_offset(tensor, batch_, place_.query, place_.head);
  }
  RA_INLINE int64_t lse_offset() const { return statistic_offset(params_.sizes, batch_, place_.query, place_.head); }

  const ForwardParams& params_;
  const int row_;
  const Row place_;
  const int batch_;
  const float maximum_, sum_;
  const int columns_;  // none if the row is to be left alone
  float earlier_lse_;
  RowQuads<kValueDim> earlier_;
};

}  // namespace ra::hopper::forward
