// The forward kernel's shared memory, and the two threads that find work and load it.
#pragma once

#include "matrices.h"
#include "pipeline.h"

namespace ra::hopper::forward {

// One tile of queries against a run of key tiles, each of which is a step.
struct Item {
  int steps;
  int first_key, key_head;
  int batch, part, first_query;
  Range heads, unmasked;
};

struct Shared {
  using KeyTile = SharedTile<kForward.keys, kHeadDim>;
  using KeyPipeline = Pipeline<kForward.stages>;

  SharedTile<kForward.rows(), kHeadDim> q;
  KeyTile k[kForward.stages], v[kForward.stages];
  Pipeline<1> queries;
  KeyPipeline keys, values;
  Mailbox<Item> items;

  RA_INLINE void init(int computing_warps) {
    queries.init(1, computing_warps);
    keys.init(1, computing_warps);
    values.init(1, computing_warps);
    items.init(computing_warps * kWarpSize + 1);
    ptx::publish_shared();
  }
};

RA_INLINE bool describe(const ForwardParams& params, WorkOrder::Position position, Item& item) {
  const uint32_t stream = position.stream, key_stream = stream / params.streams_per_key_head;
  item.batch = key_stream / params.sizes.key_heads;
  item.key_head = key_stream % params.sizes.key_heads;
  item.part = position.part;
  item.heads = params.head_groups.heads_of(item.key_head);
  item.heads.begin += stream % params.streams_per_key_head * params.tile_heads;
  item.first_query = (params.order.tiles - 1 - position.tile) * params.tile_queries;

  const TileSpan span = params.keys_of_query.of_tile(item.batch, item.first_query, params.tile_queries);
  const uint32_t tiles = ceil_div<uint32_t>(span.visible.size(), kForward.keys), parts = params.order.parts;
  const uint32_t first_tile = tiles * item.part / parts;
  item.steps = tiles * (item.part + 1) / parts - first_tile;
  item.first_key = span.visible.begin + first_tile * kForward.keys;
  item.unmasked = span.unmasked;
  return !item.heads.empty() && (item.steps > 0 || !params.in_place);
}

class Loader {
 public:
  RA_INLINE Loader(const ForwardParams& params, const ForwardParams* maps, Shared& shared)
      : params_(params), maps_(maps), shared_(shared) {}

  RA_INLINE void run() {
    for (uint32_t received = 0;; ++received) {
      const Item& item = shared_.items.receive(received);
      if (item.steps == kNoMoreItems) return;
      if (item.steps > 0) load(item);
      shared_.items.release(received);
      shared_.items.ask_for_next();
    }
  }

 private:
  // In the order in which the buffers become free: keys run one step ahead of values.
  RA_INLINE void load(const Item& item) {
    load_keys(item, 0);
    const int bytes = params_.tile_queries * params_.tile_heads * kHeadDim * kElementBytes;
    shared_.q.load(&maps_->q, item.batch, item.first_query, item.heads.begin,
                   shared_.queries.begin_load(query_use_++, bytes));
    RA_NO_UNROLL for (int step = 0; step < item.steps; ++step) {
      if (step + 1 < item.steps) load_keys(item, step + 1);
      load_tile(item, step, &maps_->v, shared_.v, shared_.values);
    }
    key_use_ += item.steps;
  }

  RA_INLINE void load_keys(const Item& item, int step) { load_tile(item, step, &maps_->k, shared_.k, shared_.keys); }

  RA_INLINE void load_tile(const Item& item, int step, const TensorMap* map, Shared::KeyTile* stages,
                           Shared::KeyPipeline& pipeline) {
    const uint32_t use = key_use_ + step;
    stages[pipeline.stage(use)].load(map, item.batch, item.first_key + step * kForward.keys, item.key_head,
                                     pipeline.begin_load(use, Shared::KeyTile::kBytes));
  }

  const ForwardParams& params_;
  const ForwardParams* maps_;
  Shared& shared_;
  uint32_t query_use_ = 0, key_use_ = 0;
};

}  // namespace ra::hopper::forward
