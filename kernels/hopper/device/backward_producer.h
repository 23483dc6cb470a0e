// What an item of the backward kernel covers, the thread that loads it, and the one that sees to the additions to dq.
#pragma once

#include "backward_layout.h"

namespace ra::hopper::backward {

// In the deterministic mode even a key tile that nobody sees takes its turn, so that the chain has no gap.
RA_INLINE Range query_tiles(const BackwardParams& params, Range visible) {
  if (visible.empty() && !params.dq_semaphores) return {0, 0};
  return {int(uint32_t(visible.begin) / kQueries), int(ceil_div<uint32_t>(visible.end, kQueries))};
}

// Keys from several ranks may share a tile, and then the queries that see them can lie far apart. Returns the tiles in
// between, if they include the middle one.
RA_INLINE Range unseen_tiles(const BackwardParams& params, int batch, int first_key, Range visible) {
  constexpr int kFewQueries = 8 * kQueries;
  if (!params.queries_of_key.has_table() || params.dq_semaphores || visible.size() <= kFewQueries) return {0, 0};
  const int key = params.keys_of_query.of_row(batch, uint32_t(visible.begin + visible.end) / 2).begin;
  if (key <= first_key || key >= first_key + kKeys) return {0, 0};
  const uint32_t begin = clamp(params.queries_of_key.of_row(batch, key - 1).end, visible.begin, visible.end);
  const uint32_t end = clamp(params.queries_of_key.of_row(batch, key).begin, visible.begin, visible.end);
  return {int(ceil_div<uint32_t>(begin, kQueries)), int(end / kQueries)};
}

RA_INLINE int count_query_tiles(const BackwardParams& params, int batch, uint32_t key_tile) {
  if (kMasked)
    return TileLists::steps_of<kQueries>(params.query_tiles.list(batch, key_tile / kItemsPerList).entries).size();
  const Range visible = params.queries_of_key.of_tile(batch, key_tile * kKeys, kKeys).visible;
  return query_tiles(params, visible).size() - unseen_tiles(params, batch, key_tile * kKeys, visible).size();
}

// A part takes the tiles whose index leaves its remainder.
RA_INLINE Range tiles_of_part(const BackwardParams& params, const Item& item, Range tiles) {
  const uint32_t parts = params.order.parts, lead = parts - 1 - item.part;
  return {int((tiles.begin + lead) / parts), int((tiles.end + lead) / parts)};
}

// These two find an item's keys and steps.
RA_INLINE void follow_intervals(const BackwardParams& params, uint32_t tile, Item& item) {
  if (params.key_order) tile = uint32_t(params.key_order[item.batch * params.order.tiles + tile]) % params.order.tiles;
  item.first_key = tile * kKeys;

  item.tiles_of_predecessor = {0, 0};
  if (params.dq_semaphores && item.first_key > 0) {
    const TileSpan before = params.queries_of_key.of_tile(item.batch, item.first_key - kKeys, kKeys);
    item.tiles_of_predecessor = query_tiles(params, before.visible);
  }
  const TileSpan span = params.queries_of_key.of_tile(item.batch, item.first_key, kKeys);
  // Keys past the end load as zeros, but their weights could overflow.
  item.unmasked = item.first_key + kKeys <= params.sizes.keys ? span.unmasked : Range{0, 0};

  const Range gap = tiles_of_part(params, item, unseen_tiles(params, item.batch, item.first_key, span.visible)),
              own = tiles_of_part(params, item, query_tiles(params, span.visible));
  item.last_tile = (own.end - 1) * params.order.parts + item.part;
  item.gap_at = (own.end - gap.end) * item.heads.size();
  item.gap = gap.size() * item.heads.size();
  item.all_steps = own.size() * item.heads.size() - item.gap;
  item.inverse_heads = ~0u / item.heads.size();
  item.phase = (own.end - ceil_div<uint32_t>(params.sizes.queries, kQueries)) * item.heads.size();
}

RA_INLINE void follow_list(const BackwardParams& params, uint32_t tile, Item& item) {
  const TileLists::List list = params.query_tiles.list(item.batch, tile / kItemsPerList);
  item.first_key = list.tile * kMaskTile + tile % kItemsPerList * kKeys;
  const Range own = tiles_of_part(params, item, TileLists::steps_of<kQueries>(list.entries));
  item.last_tile = (own.end - 1) * params.order.parts + item.part;
  item.all_steps = own.size() * item.heads.size();
  item.inverse_heads = ~0u / item.heads.size();
  item.phase = -uint32_t(list.lead) * (kMaskTile / kQueries) * item.heads.size();
}

RA_INLINE void describe(const BackwardParams& params, Item& item) {
  const WorkOrder::Position position = params.order.at(item.index);
  item.batch = uint32_t(position.stream) / params.sizes.kv_heads;
  item.kv_head = uint32_t(position.stream) % params.sizes.kv_heads;
  item.part = position.part;
  item.heads = params.head_groups.heads_of(item.kv_head);
  if (kMasked)
    follow_list(params, position.tile, item);
  else
    follow_intervals(params, position.tile, item);
}

class Producer {
 public:
  RA_INLINE Producer(const BackwardParams& params, const BackwardParams* maps, Shared& shared)
      : params_(params), maps_(maps), shared_(shared) {}

  RA_INLINE void run() {
    for (uint32_t received = 0;; ++received) {
      const Item& item = shared_.items.receive(received);
      if (item.steps == kNoMoreItems) return;
      if (item.steps > 0)
        load(item);
      else
        shared_.keys.begin_load(item.number, 0);  // every item uses the buffer, which saves a counter
      received = item.number;
      shared_.items.release(received);
      shared_.items.ask_for_next();
    }
  }

 private:
  RA_INLINE void load(const Item& item) {
    Step step(params_, item);
    load_queries(item, step);
    load_keys(item);  // after the first queries, since the keys' buffer becomes free later than theirs
    RA_NO_UNROLL while (step.advance(params_, item)) load_queries(item, step);
  }

  RA_INLINE void load_keys(const Item& item) {
    ptx::Barrier& done = shared_.keys.begin_load(item.number, Shared::KeyTile::kBytes + Shared::ValueTile::kBytes);
    shared_.k.load(&maps_->k, item.batch, item.first_key, item.kv_head, done);
    shared_.v.load(&maps_->v, item.batch, item.first_key, item.kv_head, done);
  }

  RA_INLINE void load_queries(const Item& item, Step step) {
    const int stage = Shared::QueryPipeline::stage(query_use_);
    const auto [tile, head] = step.place(item, params_.order);
    const int query = first_query_of(params_, tile);
    const int pattern = kMasked ? params_.query_tiles.pattern<kQueries>(tile) : RA_FULL_TILE;
    const uint32_t index = params_.state.index(params_.sizes, item.batch, head, query);
    shared_.queries.wait_until_empty(query_use_);
    const bool has_bits = kMasked && params_.query_tiles.is_partial(pattern);
    const bool needs_mask = kMasked ? has_bits : query < item.unmasked.begin || query + kQueries > item.unmasked.end;
    shared_.notes[stage] = {query, head, needs_mask, index};
    ptx::Barrier& done = shared_.queries.full(query_use_);
    done.arrive_expecting(Shared::QueryTile::kBytes + (kWide ? 0 : Shared::DoutTile::kBytes) + sizeof(Statistics) +
                          has_bits * sizeof(StepBits));
    if (has_bits)
      ptx::bulk_load(shared_.bits + stage, params_.query_tiles.bits(pattern, kWide ? query : 0), sizeof(StepBits),
                     done);
    shared_.q[stage].load(&maps_->q, item.batch, query, head, done);
    const auto* statistics = reinterpret_cast<const ChunkStatistics*>(params_.state.statistics);
    ptx::bulk_load(&shared_.statistics[stage], statistics + index, sizeof(Statistics), done);
    shared_.dout[Shared::DoutPipeline::stage(query_use_)].load(
        &maps_->dout, item.batch, query, head,
        kWide ? shared_.douts.begin_load(query_use_, Shared::DoutTile::kBytes) : done);
    ++query_use_;
    ptx::add(&params_.state.board->progress, 1);
  }

  const BackwardParams& params_;
  const BackwardParams* maps_;
  Shared& shared_;
  uint32_t query_use_ = 0;
};

// Adds the staged part of each step's dq to memory.
// In the deterministic mode, key tiles add to a tile of dq in the order in which they are claimed. So the one that is
// waited for belongs to a work-group that is running, and the wait ends.
template <int kGroup>
class DqWriter {
 public:
  RA_INLINE DqWriter(const BackwardParams& params, Shared& shared) : params_(params), shared_(shared) {}

  RA_INLINE void run() {
    for (uint32_t received = 0;; ++received) {
      const Item& item = shared_.items.receive(received);
      if (item.steps == kNoMoreItems) return;
      Step step(params_, item);
      RA_NO_UNROLL for (bool more = item.steps > 0; more; more = step.advance(params_, item)) { write(item, step); }
      shared_.items.release(received);
    }
  }

 private:
  RA_INLINE void write(const Item& item, Step step) {
    const auto [tile, head] = step.place(item, params_.order);
    const uint32_t turn = turn_of(item, tile);
    const uint32_t index = params_.state.index(params_.sizes, item.batch, head, first_query_of(params_, tile));
    if (kMasked ? params_.dq_semaphores != nullptr : item.tiles_of_predecessor.contains(tile)) {
      while (ptx::load_acquire(params_.dq_semaphores + index + kGroup) < turn) continue;
      if (kStagedChunks > 0) ptx::fence_async_proxy_global();
    }
    shared_.dq[kGroup].full(use_).arrive();
    shared_.dq[kGroup].wait_until_empty(++use_);
    if (kStagedChunks > 0) {
      constexpr Range kPanels = dq_panels(kGroup);
      Floats4* tile_of_dq = reinterpret_cast<Floats4*>(params_.state.dq) + uint64_t(index) * kChunkVectors;
      RA_NO_UNROLL for (int first = kPanels.begin * kGroupThreads; first < kStagedChunks * kChunkVectors;
                        first += kChunkVectors) {
        ptx::bulk_add(tile_of_dq + first, shared_.staged_dq + first,
                      (kPanels.end - kPanels.begin) * kGroupThreads * sizeof(Floats4));
      }
      ptx::bulk_wait_read();
    }
    if (!params_.dq_semaphores) return;
    if (kStagedChunks > 0) {
      ptx::bulk_wait();
      ptx::fence_async_proxy_global();
    }
    ptx::raise_release(params_.dq_semaphores + index + kGroup, turn + kKeys);
  }

  // How many keys add to the tile before the item's, or would if they were seen.
  RA_INLINE uint32_t turn_of(const Item& item, int tile) const {
    if (!kMasked || !params_.dq_semaphores) return item.first_key;
    return params_.query_tiles.turn<kQueries>(tile) * kMaskTile + uint32_t(item.first_key) % kMaskTile;
  }

  const BackwardParams& params_;
  Shared& shared_;
  uint32_t use_ = 0;
};

}  // namespace ra::hopper::backward
