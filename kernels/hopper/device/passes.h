// The small kernels before and after the two large ones. All are bound by memory, and move 16 bytes at a time.
#pragma once

#include "backward_layout.h"
#include "softmax.h"

namespace ra::hopper::passes {

using backward::kChunkVectors;
using backward::kQueries;

// How a work-group's threads cover rows of up to `kColumns`.
template <int kColumns>
struct Rows {
  static constexpr int kLanes = lanes_per_row(kColumns), kAtOnce = kPassThreads / kLanes,
                       kRounds = ceil_div(kQueries, kAtOnce);
  static RA_INLINE int own(int round = 0) { return round * kAtOnce + thread_index() / kLanes; }
  static RA_INLINE int column() { return thread_index() % kLanes * kVectorElements; }
};
using ValueRows = Rows<kValueDim>;
using DqRows = Rows<kHeadDim>;

RA_INLINE void begin_pass() {
  ptx::launch_dependents();
  ptx::wait_for_prior_grid();
}

// Joins the parts of a forward pass whose keys were split, and merges them into the running state.
RA_INLINE void merge_parts(const MergeParams& params) {
  const Sizes& sizes = params.sizes;
  const RunningState& state = params.state;
  constexpr int kPartsAtOnce = 8;  // their loads wait together
  const uint32_t rows = sizes.batch * sizes.queries * sizes.heads,
                 row = work_group_index() * ValueRows::kAtOnce + ValueRows::own();
  const int column = ValueRows::column();
  const bool works = row < rows && column < sizes.value_dim;
  const uint32_t token = row / sizes.heads;
  const int head = row % sizes.heads, query = token % sizes.queries, batch = token / sizes.queries;
  const int64_t lse_offset = statistic_offset(sizes, batch, query, head);
  float lse = 0;
  begin_pass();
  if (works) {
    float maximum = -kInfinity, sum = 0;
    Floats8 out = 0;
    const float earlier = earlier_lse(state, lse_offset, head);
    for (int64_t first = 0; first < params.parts; first += kPartsAtOnce) {
      float part_lse[kPartsAtOnce], largest = maximum;
      Floats8 part_out[kPartsAtOnce];
      RA_UNROLL for (int index = 0; index < kPartsAtOnce; ++index) {
        const int64_t part = first + index;
        part_lse[index] = -kInfinity;
        part_out[index] = 0;
        if (part >= params.parts) continue;
        part_lse[index] = params.part_lse[part * rows + lse_offset];
        part_out[index] = load_vector(params.part_out + (part * rows + row) * sizes.value_dim + column);
      }
      RA_UNROLL for (float& value : part_lse) largest = __builtin_fmaxf(largest, value *= kLog2E);
      const float shift = finite_shift(largest), correction = ptx::exp2(maximum - shift);
      out *= correction;
      sum *= correction;
      maximum = largest;
      RA_UNROLL for (int index = 0; index < kPartsAtOnce; ++index) {
        const float weight = ptx::exp2(part_lse[index] - shift);
        out += part_out[index] * weight;
        sum += weight;
      }
    }
    const Merge merge(earlier, maximum, sum);
    out *= merge.newer_factor;
    if (state.previous.data) {
      const int64_t offset = row_offset(state.previous, batch, query, head) + column;
      out += load_vector(elements_at<float>(state.previous, offset)) * merge.earlier_factor;
    }
    store_vector(state.out, row_offset(state.out, batch, query, head) + column, out);
    lse = merge.lse;
  }
  sync_warp();  // all lanes of the row have read the old lse
  if (works && column == 0) state.lse[lse_offset] = lse;
}

// The tile of the query state that a work-group has. Heads vary fastest, as they do in the tensors.
struct QueryTile {
  int batch, head, first_query;
  int64_t index;

  RA_INLINE QueryTile(const Sizes& sizes, const QueryState& state) {
    const uint32_t batch_tile = work_group_index() / sizes.heads, tiles = state.chunks / (kQueries / kChunk);
    head = work_group_index() % sizes.heads;
    batch = batch_tile / tiles;
    first_query = batch_tile % tiles * kQueries;
    index = state.index(sizes, batch, head, first_query);
  }
};

constexpr int kTileVectors = kQueries / kChunk * kChunkVectors;

RA_INLINE bool in_tile(uint32_t vector) { return kTileVectors % kPassThreads == 0 || vector < kTileVectors; }

RA_INLINE Floats4* dq_vectors(const QueryState& state, const QueryTile& tile) {
  return reinterpret_cast<Floats4*>(state.dq) + tile.index * kChunkVectors;
}

// Computes delta, lays it out with lse as the backward kernel loads them, and clears dq.
RA_INLINE void start_backward(const StartParams& params) {
  const Sizes& sizes = params.sizes;
  const QueryTile tile(sizes, params.state);
  begin_pass();
  Elements8 out[ValueRows::kRounds] = {}, dout[ValueRows::kRounds] = {};
  float lse[ValueRows::kRounds] = {}, dlse[ValueRows::kRounds] = {};
  RA_UNROLL for (int round = 0; round < ValueRows::kRounds; ++round) {
    const int row = ValueRows::own(round), query = tile.first_query + row;
    if (row >= kQueries || query >= sizes.queries || ValueRows::column() >= sizes.value_dim) continue;
    const auto load = [&](const ra_tensor& tensor) RA_LAMBDA {
      const int64_t offset = row_offset(tensor, tile.batch, query, tile.head) + ValueRows::column();
      return load_as<Elements8>(elements_at<Element>(tensor, offset));
    };
    out[round] = load(params.out);
    dout[round] = load(params.dout);
    const int64_t offset = statistic_offset(sizes, tile.batch, query, tile.head);
    lse[round] = params.lse[offset];
    if (params.dlse) dlse[round] = params.dlse[offset];
  }

  if (work_group_index() == 0) {
    for (uint32_t vector = thread_index(); vector < sizeof(WorkBoard) / kVectorBytes; vector += kPassThreads)
      reinterpret_cast<Floats4*>(params.state.board)[vector] = 0;
  }
  RA_UNROLL for (int first = 0; first < kTileVectors; first += kPassThreads) {
    if (in_tile(first + thread_index())) dq_vectors(params.state, tile)[first + thread_index()] = 0;
  }

  auto* statistics = reinterpret_cast<backward::ChunkStatistics*>(params.state.statistics) + tile.index;
  RA_UNROLL for (int round = 0; round < ValueRows::kRounds; ++round) {
    float sum = 0;
    RA_UNROLL for (int index = 0; index < kVectorElements; ++index) {
      sum = __builtin_fmaf(ptx::widen(out[round][index]), ptx::widen(dout[round][index]), sum);
    }
    const float delta = sum_over_lanes<ValueRows::kLanes>(sum) - dlse[round];
    const int row = ValueRows::own(round), query = tile.first_query + row;
    if (row >= kQueries || ValueRows::column() != 0) continue;
    statistics[row / kChunk].lse_log2[row % kChunk] = lse[round] * kLog2E;
    statistics[row / kChunk].delta[row % kChunk] = delta;
    if (query < sizes.queries) params.delta[statistic_offset(sizes, tile.batch, query, tile.head)] = delta;
  }
}

// Adds up the parts of dk and dv, in a fixed order.
RA_INLINE void sum_parts(const SumParams& params) {
  const int64_t offset = (int64_t(work_group_index()) * kPassThreads + thread_index()) * kVectorElements;
  begin_pass();
  const auto add_up = [&](const SumParams::Gradient& gradient) RA_LAMBDA {
    Floats8 sum = 0;
    if (offset >= gradient.elements) return;
    if (params.accumulate) sum = load_vector(elements_at<float>(gradient.sum, offset));
    _Pragma("unroll 4") for (int part = 0; part < params.parts; ++part) {
      sum += load_vector(gradient.parts + part * gradient.elements + offset);
    }
    store_vector(gradient.sum, offset, sum);
  };
  add_up(params.dk);
  add_up(params.dv);
}

// Scales and rounds dq, and turns it from the order of the registers into rows.
RA_INLINE void finish_backward(const FinishParams& params) {
  const Sizes& sizes = params.sizes;
  const QueryTile tile(sizes, params.state);
  auto& rows = shared_memory<Element[kQueries][kHeadDim + kFinishPadding]>();
  constexpr int kRounds = ceil_div(kTileVectors, kPassThreads);
  Floats4 sums[kRounds];
  begin_pass();
  RA_UNROLL for (int round = 0; round < kRounds; ++round) {
    const uint32_t vector = round * kPassThreads + thread_index();
    if (in_tile(vector)) sums[round] = dq_vectors(params.state, tile)[vector];
  }
  RA_UNROLL for (int round = 0; round < kRounds; ++round) {
    const uint32_t vector = round * kPassThreads + thread_index();
    if (!in_tile(vector)) continue;
    const int query = vector / kChunkVectors * kChunk + first_column();
    RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const int column = vector % kChunkVectors / kWarpSize * kWarpRows + lane_index() / kRowLanes + row * kChunk;
      const Pair pair = ptx::pack(sums[round][2 * row] * params.scale, sums[round][2 * row + 1] * params.scale);
      rows[query][column] = Element(pair);
      rows[query + 1][column] = Element(pair >> 16);
    }
  }
  sync_work_group();
  RA_UNROLL for (int round = 0; round < DqRows::kRounds; ++round) {
    const int row = DqRows::own(round), query = tile.first_query + row;
    if (row >= kQueries || query >= sizes.queries || DqRows::column() >= sizes.head_dim) continue;
    const int64_t offset = row_offset(params.dq, tile.batch, query, tile.head) + DqRows::column();
    store_as(elements_at<Element>(params.dq, offset), load_as<Elements8>(&rows[row][DqRows::column()]));
  }
}

}  // namespace ra::hopper::passes
