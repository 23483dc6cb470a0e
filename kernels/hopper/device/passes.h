// The small kernels before and after the two large ones. All are bound by memory, and move 16 bytes at a time.
#pragma once

#include "backward_layout.h"
#include "softmax.h"

namespace ra::hopper::passes {

using backward::DqPieces;
using backward::kQueries;

// Neighbouring lanes of one warp share a row.
constexpr int kLanesPerRow = kHeadDim / kVectorElements, kRowsAtOnce = kPassThreads / kLanesPerRow;
RA_INLINE int own_row() { return thread_index() / kLanesPerRow; }
RA_INLINE int own_column() { return thread_index() % kLanesPerRow * kVectorElements; }

RA_INLINE void begin_pass() {
  ptx::launch_dependents();
  ptx::wait_for_prior_grid();
}

// Joins the parts of a forward pass whose keys were split, and merges them into the running state.
RA_INLINE void merge_parts(const MergeParams& params) {
  const Sizes& sizes = params.sizes;
  const RunningState& state = params.state;
  constexpr int kPartsAtOnce = 8;  // their loads wait together
  const uint32_t rows = sizes.batch * sizes.queries * sizes.heads, row = work_group_index() * kRowsAtOnce + own_row();
  const int column = own_column();
  const bool works = row < rows && column < sizes.head_dim;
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
        part_out[index] = load_vector(params.part_out + (part * rows + row) * sizes.head_dim + column);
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

constexpr int kRowRounds = ceil_div(kQueries, kRowsAtOnce);
constexpr int kTileVectors = kQueries / kChunk * DqPieces::kChunkVectors;
static_assert(kTileVectors % kPassThreads == 0);

RA_INLINE Floats4* dq_vectors(const QueryState& state, const QueryTile& tile) {
  return reinterpret_cast<Floats4*>(state.dq) + tile.index * DqPieces::kChunkVectors;
}

// Computes delta, lays it out with lse as the backward kernel loads them, and clears dq.
RA_INLINE void start_backward(const StartParams& params) {
  const Sizes& sizes = params.sizes;
  const QueryTile tile(sizes, params.state);
  begin_pass();
  Elements8 out[kRowRounds] = {}, dout[kRowRounds] = {};
  float lse[kRowRounds] = {}, dlse[kRowRounds] = {};
  RA_UNROLL for (int round = 0; round < kRowRounds; ++round) {
    const int row = round * kRowsAtOnce + own_row(), query = tile.first_query + row;
    if (row >= kQueries || query >= sizes.queries || own_column() >= sizes.head_dim) continue;
    const auto load = [&](const ra_tensor& tensor) RA_LAMBDA {
      const int64_t offset = row_offset(tensor, tile.batch, query, tile.head) + own_column();
      return load_as<Elements8>(elements_at<Element>(tensor, offset));
    };
    out[round] = load(params.out);
    dout[round] = load(params.dout);
    const int64_t offset = statistic_offset(sizes, tile.batch, query, tile.head);
    lse[round] = params.lse[offset];
    if (params.dlse) dlse[round] = params.dlse[offset];
  }

  if (work_group_index() == 0 && thread_index() == 0) *params.state.claimed = *params.state.progress = 0;
  RA_UNROLL for (int first = 0; first < kTileVectors; first += kPassThreads) {
    dq_vectors(params.state, tile)[first + thread_index()] = 0;
  }

  auto* statistics = reinterpret_cast<backward::ChunkStatistics*>(params.state.statistics) + tile.index;
  RA_UNROLL for (int round = 0; round < kRowRounds; ++round) {
    float sum = 0;
    RA_UNROLL for (int index = 0; index < kVectorElements; ++index) {
      sum = __builtin_fmaf(ptx::widen(out[round][index]), ptx::widen(dout[round][index]), sum);
    }
    const float delta = sum_over_lanes<kLanesPerRow>(sum) - dlse[round];
    const int row = round * kRowsAtOnce + own_row(), query = tile.first_query + row;
    if (row >= kQueries || own_column() != 0) continue;
    statistics[row / kChunk].lse_log2[row % kChunk] = lse[round] * kLog2E;
    statistics[row / kChunk].delta[row % kChunk] = delta;
    if (query < sizes.queries) params.delta[statistic_offset(sizes, tile.batch, query, tile.head)] = delta;
  }
}

// Adds up the parts of dk and dv, in a fixed order.
RA_INLINE void sum_parts(const SumParams& params) {
  const int64_t offset = (int64_t(work_group_index()) * kPassThreads + thread_index()) * kVectorElements;
  begin_pass();
  if (offset >= params.elements) return;
  Floats8 dk = 0, dv = 0;
  if (params.accumulate) {
    dk = load_vector(elements_at<float>(params.dk, offset));
    dv = load_vector(elements_at<float>(params.dv, offset));
  }
  _Pragma("unroll 2") for (int part = 0; part < params.parts; ++part) {
    dk += load_vector(params.parts_of_dk_then_dv + part * params.elements + offset);
    dv += load_vector(params.parts_of_dk_then_dv + (params.parts + part) * params.elements + offset);
  }
  store_vector(params.dk, offset, dk);
  store_vector(params.dv, offset, dv);
}

// Scales and rounds dq, and turns it from the order of the registers into rows.
RA_INLINE void finish_backward(const FinishParams& params) {
  const Sizes& sizes = params.sizes;
  const QueryTile tile(sizes, params.state);
  auto& rows = shared_memory<Element[kQueries][kHeadDim + kFinishPadding]>();
  constexpr int kRounds = kTileVectors / kPassThreads;
  Floats4 sums[kRounds];
  begin_pass();
  RA_UNROLL for (int round = 0; round < kRounds; ++round) {
    sums[round] = dq_vectors(params.state, tile)[round * kPassThreads + thread_index()];
  }
  RA_UNROLL for (int round = 0; round < kRounds; ++round) {
    const uint32_t vector = round * kPassThreads + thread_index();
    const int query = vector / DqPieces::kChunkVectors * kChunk + first_column();
    RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const int column = vector % DqPieces::kChunkVectors / kGroupThreads * kGroupRows + row_in_group(row);
      const Pair pair = ptx::pack(sums[round][2 * row] * params.scale, sums[round][2 * row + 1] * params.scale);
      rows[query][column] = Element(pair);
      rows[query + 1][column] = Element(pair >> 16);
    }
  }
  sync_work_group();
  RA_UNROLL for (int round = 0; round < kRowRounds; ++round) {
    const int row = round * kRowsAtOnce + own_row(), query = tile.first_query + row;
    if (row >= kQueries || query >= sizes.queries || own_column() >= sizes.head_dim) continue;
    const int64_t offset = row_offset(params.dq, tile.batch, query, tile.head) + own_column();
    store_as(elements_at<Element>(params.dq, offset), load_as<Elements8>(&rows[row][own_column()]));
  }
}

}  // namespace ra::hopper::passes
