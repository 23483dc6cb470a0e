// The backward kernel's single threads: one finds work, one loads it, and one orders the additions to dq.
#pragma once

#include "backward_layout.h"

namespace ra::hopper::backward {

// In the deterministic mode even a key tile that nobody sees takes its turn, so that the chain has no gap.
RA_INLINE Range query_tiles(const BackwardParams& params, Range visible) {
  if (visible.empty() && !params.dq_semaphores) return {0, 0};
  return {int(uint32_t(visible.begin) / kQueries), int(ceil_div<uint32_t>(visible.end, kQueries))};
}

// Work-groups that start at different times would trail each other through the query tiles, too far apart for L2 to
// hold q, dout and dq between them. So each starts on the tile whose index, modulo a period, follows a clock that all
// share, and they travel in packs. A longer period makes larger packs, but leaves more tiles over for the end.
RA_INLINE int tiles_to_put_off(const BackwardParams& params, Range tiles) {
  constexpr int kFewTiles = 2048 / kQueries;  // neighbours that start together stay together for so long
  if (params.dq_semaphores || tiles.size() <= kFewTiles) return 0;
  const uint32_t clock = ptx::load_latest(params.state.progress) / work_group_count();
  const uint32_t size_bits = 32 - __builtin_clz(tiles.size()), period = 1 << (size_bits / 2 + 1);
  const int skipped = (tiles.end + clock) & (period - 1);
  return skipped < tiles.size() ? skipped : 0;
}

RA_INLINE bool describe(const BackwardParams& params, WorkOrder::Position position, Item& item) {
  item.batch = uint32_t(position.stream) / params.sizes.kv_heads;
  item.kv_head = uint32_t(position.stream) % params.sizes.kv_heads;
  item.part = position.part;
  uint32_t tile = position.tile;
  if (params.key_order) tile = uint32_t(params.key_order[item.batch * params.order.tiles + tile]) % params.order.tiles;
  item.first_key = tile * kKeys;
  item.heads = params.head_groups.heads_of(item.kv_head);

  item.tiles_of_predecessor = {0, 0};
  if (params.dq_semaphores && item.first_key > 0) {
    const TileSpan before = params.queries_of_key.of_tile(item.batch, item.first_key - kKeys, kKeys);
    item.tiles_of_predecessor = query_tiles(params, before.visible);
  }
  const TileSpan span = params.queries_of_key.of_tile(item.batch, item.first_key, kKeys);
  // Keys past the end load as zeros, but their weights could overflow.
  item.unmasked = item.first_key + kKeys <= params.sizes.keys ? span.unmasked : Range{0, 0};

  // A part takes the tiles whose index leaves its remainder.
  const Range tiles = query_tiles(params, span.visible);
  const uint32_t parts = params.order.parts, lead = parts - 1 - item.part;
  const Range own = {int((tiles.begin + lead) / parts), int((tiles.end + lead) / parts)};
  item.last_tile = (own.end - 1) * parts + item.part;
  item.tiles = own.size();
  item.steps = own.size() * item.heads.size();
  item.skipped = tiles_to_put_off(params, own);
  return item.steps > 0 || !params.accumulate;  // zeros need to be written, but not added
}

class Producer {
 public:
  RA_INLINE Producer(const BackwardParams& params, const BackwardParams* maps, Shared& shared)
      : params_(params), maps_(maps), shared_(shared) {}

  RA_INLINE void run() {
    for (uint32_t received = 0;; ++received) {
      const Item& item = shared_.items.receive(received);
      if (item.steps == kNoMoreItems) return;
      Step step(item);
      RA_NO_UNROLL for (int index = 0; index < item.steps; ++index, step.advance(item)) {
        load_queries(item, step);
        // After the first queries, since the keys' buffer becomes free later than theirs.
        if (index == 0) load_keys(item);
      }
      shared_.items.release(received);
      shared_.items.ask_for_next();
    }
  }

 private:
  RA_INLINE void load_keys(const Item& item) {
    ptx::Barrier& done = shared_.keys.begin_load(key_use_++, 2 * Shared::KeyTile::kBytes);
    shared_.k.load(&maps_->k, item.batch, item.first_key, item.kv_head, done);
    shared_.v.load(&maps_->v, item.batch, item.first_key, item.kv_head, done);
  }

  RA_INLINE void load_queries(const Item& item, Step step) {
    const int stage = Shared::QueryPipeline::stage(query_use_), head = step.head();
    const int query = step.tile(item, params_.order) * kQueries;
    const uint32_t index = params_.state.index(params_.sizes, item.batch, head, query);
    shared_.queries.wait_until_empty(query_use_);
    shared_.notes[stage] = {query, head, query < item.unmasked.begin || query + kQueries > item.unmasked.end, index};
    ptx::Barrier& done = shared_.queries.full(query_use_++);
    done.arrive_expecting(2 * Shared::QueryTile::kBytes + sizeof(Statistics));
    shared_.q[stage].load(&maps_->q, item.batch, query, head, done);
    shared_.dout[stage].load(&maps_->dout, item.batch, query, head, done);
    const auto* statistics = reinterpret_cast<const ChunkStatistics*>(params_.state.statistics);
    ptx::bulk_load(&shared_.statistics[stage], statistics + index, sizeof(Statistics), done);
    if (head == item.heads.begin) ptx::add_one(params_.state.progress);
  }

  const BackwardParams& params_;
  const BackwardParams* maps_;
  Shared& shared_;
  uint32_t query_use_ = 0, key_use_ = 0;
};

// In the deterministic mode, key tiles add to a tile of dq in their order. The one that is waited for was claimed
// earlier, by a work-group that is running, so the wait ends.
class DqSequencer {
 public:
  RA_INLINE DqSequencer(const BackwardParams& params, Shared& shared) : params_(params), shared_(shared) {}

  RA_INLINE void run() {
    for (uint32_t received = 0;; ++received) {
      const Item& item = shared_.items.receive(received);
      if (item.steps == kNoMoreItems) return;
      Step step(item);
      RA_NO_UNROLL for (int left = params_.dq_semaphores ? item.steps : 0; left > 0; --left, step.advance(item)) {
        take_turn(item, step);
      }
      shared_.items.release(received);
    }
  }

 private:
  RA_INLINE void take_turn(const Item& item, Step step) {
    const int tile = step.tile(item, params_.order);
    uint32_t* turn =
        params_.dq_semaphores + params_.state.index(params_.sizes, item.batch, step.head(), tile * kQueries);
    if (item.tiles_of_predecessor.contains(tile)) {
      while (ptx::load_acquire(turn) < uint32_t(item.first_key)) continue;
    }
    shared_.dq_semaphores.full(use_).arrive();
    shared_.dq_semaphores.wait_until_empty(++use_);
    ptx::raise_release(turn, item.first_key + kKeys);
  }

  const BackwardParams& params_;
  Shared& shared_;
  uint32_t use_ = 0;
};

}  // namespace ra::hopper::backward
