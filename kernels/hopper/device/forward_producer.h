// The forward kernel's shared memory, and the two threads that find work and load it.
#pragma once

#include "matrices.h"
#include "scheduler.h"

namespace ra::hopper::forward {

// One tile of queries against some key tiles, each of which is a step.
struct Item {
  int steps;
  uint32_t number;  // among the work-group's items
  union {
    int first_key;
    int first_step;  // under a tile mask, among the steps of all lists
  };
  int kv_head;
  union {
    int first_width;    // the keys that the first step uses
    int first_pattern;  // under a tile mask
  };
  int batch, part, first_query;
  Range heads, unmasked;
};

struct Shared {
  using KeyTile = SharedTile<kForward.keys, kHeadDim>;
  using ValueTile = SharedTile<kForward.keys, kValueDim>;
  using QueryTile = SharedTile<kForward.rows(), kHeadDim>;
  using KeyPipeline = Pipeline<kForward.stages>;

  QueryTile q;
  KeyTile k[kForward.stages];
  ValueTile v[kForward.stages];
  Pipeline<1> queries;
  KeyPipeline keys, values;
  TileScheduler<Item> items;

  RA_INLINE void init(int consumer_warps, int cluster) {
    queries.init(1, consumer_warps);
    keys.init(1, consumer_warps * cluster);
    values.init(1, consumer_warps * cluster);
    items.init(consumer_warps * kWarpSize + 1);
    ptx::fence_async_proxy();
  }
};

// So that the last tile ends soon after the keys do. `spare` is how far it would reach past them.
RA_INLINE int narrowest_start(int spare) {
  const int width = round_up(kForward.keys - spare, kNarrowKeys);
  return width <= kForward.narrow_starts * kNarrowKeys ? width : kForward.keys;
}

// The item at `index` has nothing to do. Moves the launch's counter past the tiles after it that have nothing either,
// at least half of them, so that a long run of such tiles costs a few loads.
RA_INLINE void skip_idle_run(const ForwardParams& params, uint32_t index, uint32_t tile, int last_key) {
  constexpr int kDoublings = 10;
  const int left = params.order.tiles - tile, queries = params.tile_queries * params.cluster;
  int idle = 1;
  RA_UNROLL for (int doubling = 1; doubling <= kDoublings; ++doubling) {
    const int run = clamp(1 << doubling, 1, left);
    if (params.keys_of_query.of_row(0, (left - run) * queries).begin >= last_key) idle = run;
  }
  ptx::raise(params.order.claimed, params.order.start_of_tile(index, tile + idle));
}

// These two find an item's queries and steps. The work-groups of a cluster get the same steps, which cover the queries
// of them all.
RA_INLINE void follow_intervals(const ForwardParams& params, uint32_t index, int tile, Item& item) {
  const int queries = params.tile_queries * params.cluster, first_query = (params.order.tiles - 1 - tile) * queries;
  item.first_query = first_query + ptx::cluster_rank() * params.tile_queries;

  const TileSpan span = params.keys_of_query.of_tile(item.batch, first_query, queries);
  if (params.skips_runs && span.visible.empty()) skip_idle_run(params, index, tile, span.visible.end);
  const uint32_t tiles = ceil_div<uint32_t>(span.visible.size(), kForward.keys), parts = params.order.parts;
  const uint32_t first_tile = tiles * item.part / parts;
  item.steps = tiles * (item.part + 1) / parts - first_tile;
  const int width = tiles < 2 * parts ? kForward.keys : narrowest_start(tiles * kForward.keys - span.visible.size());
  item.first_width = first_tile == 0 ? width : kForward.keys;
  item.first_key = span.visible.begin + first_tile * kForward.keys + width - item.first_width;
  item.unmasked = span.unmasked;
}

// Returns whether there are any such queries: the last of the mask's tiles may need fewer items than the others.
RA_INLINE bool follow_list(const ForwardParams& params, uint32_t index, uint32_t tile, Item& item) {
  const TileLists& lists = params.key_tiles;
  const uint32_t tiles_per_list = params.order.tiles / lists.row_tiles(), parts = params.order.parts;
  const TileLists::List list = lists.list(item.batch, tile / tiles_per_list);
  const int first_query = list.tile * kMaskTile + tile % tiles_per_list * params.tile_queries * params.cluster;
  item.first_query = first_query + ptx::cluster_rank() * params.tile_queries;

  const Range steps = lists.steps_of<kForward.keys>(list.entries);
  if (params.skips_runs && steps.empty())  // the empty lists come last
    ptx::raise(params.order.claimed, params.order.start_of_tile(index, params.order.tiles));
  const uint32_t before = uint32_t(steps.size()) * item.part / parts;
  item.steps = uint32_t(steps.size()) * (item.part + 1) / parts - before;
  item.first_step = steps.begin + before;
  if (item.steps > 0) item.first_pattern = lists.pattern<kForward.keys>(item.first_step);
  return first_query < params.sizes.queries;
}

RA_INLINE bool describe(const ForwardParams& params, uint32_t index, Item& item) {
  const WorkOrder::Position position = params.order.at(index);
  const uint32_t stream = position.stream, key_stream = stream / params.streams_per_kv_head;
  item.batch = key_stream / params.sizes.kv_heads;
  item.kv_head = key_stream % params.sizes.kv_heads;
  item.part = position.part;
  item.heads = params.head_groups.heads_of(item.kv_head);
  item.heads.begin += stream % params.streams_per_kv_head * params.tile_heads;
  if (!kMasked)
    follow_intervals(params, index, position.tile, item);
  else if (!follow_list(params, index, position.tile, item))
    return false;
  return !item.heads.empty() && (item.steps > 0 || !params.in_place);
}

RA_INLINE int first_key_of(const ForwardParams& params, const Item& item, int step) {
  if (kMasked) return params.key_tiles.first_column<kForward.keys>(item.first_step + step);
  return step == 0 ? item.first_key : item.first_key + item.first_width + (step - 1) * kForward.keys;
}

// A launch of one item per work-group is short, or bound by memory as in decoding. So its first keys and values start
// towards L2 while the kernel before it ends. Not with a table or lists, which that kernel may still be writing.
RA_INLINE void prefetch_only_item(const ForwardParams& params, const ForwardParams* maps) {
  if (kMasked || params.order.claimed || params.keys_of_query.has_table()) return;
  Item item;
  if (!describe(params, work_group_index() / params.cluster, item) || item.steps == 0) return;
  Shared::KeyTile::prefetch(&maps->k, item.batch, item.first_key, item.kv_head);
  Shared::ValueTile::prefetch(&maps->v, item.batch, item.first_key, item.kv_head);
}

class Producer {
 public:
  RA_INLINE Producer(const ForwardParams& params, const ForwardParams* maps, Shared& shared)
      : params_(params),
        maps_(maps),
        shared_(shared),
        policy_(params.keys_read_once ? ptx::CachePolicy::kEvictFirst : ptx::CachePolicy::kNormal) {}

  RA_INLINE void run() {
    for (uint32_t received = 0;; ++received) {
      const Item& item = shared_.items.receive(received);
      if (item.steps == kNoMoreItems) return wait_for_cluster();
      if (item.steps > 0) load(item);
      shared_.items.release(received);
      shared_.items.ask_for_next();
    }
  }

 private:
  // In the order in which the buffers become free: keys run one step ahead of values.
  RA_INLINE void load(const Item& item) {
    load_keys(item, 0);
    const int bytes = params_.tile_queries * params_.tile_heads * Shared::QueryTile::kPanels * kPanelRowBytes;
    shared_.q.load(&maps_->q, item.batch, item.first_query, item.heads.begin,
                   shared_.queries.begin_load(query_use_++, bytes));
    RA_NO_UNROLL for (int step = 0; step < item.steps; ++step) {
      if (step + 1 < item.steps) load_keys(item, step + 1);
      load_tile(item, step, &maps_->v, shared_.v, shared_.values);
    }
    key_use_ += item.steps;
  }

  // The other work-group's consumers report to this one's barriers, which must last until they have.
  RA_INLINE void wait_for_cluster() {
    if (params_.cluster == 1) return;
    RA_UNROLL for (int stage = 0; stage < kForward.stages; ++stage) {
      shared_.keys.wait_until_empty(key_use_ + stage);
      shared_.values.wait_until_empty(key_use_ + stage);
    }
  }

  RA_INLINE void load_keys(const Item& item, int step) { load_tile(item, step, &maps_->k, shared_.k, shared_.keys); }

  template <class Tile>
  RA_INLINE void load_tile(const Item& item, int step, const TensorMap* map, Tile* stages,
                           Shared::KeyPipeline& pipeline) {
    const uint32_t use = key_use_ + step;
    const int key = first_key_of(params_, item, step);
    Tile& tile = stages[pipeline.stage(use)];
    ptx::Barrier& done = pipeline.begin_load(use, Tile::kBytes);
    if (params_.cluster > 1)
      tile.multicast(map, item.batch, key, item.kv_head, done);
    else
      tile.load(map, item.batch, key, item.kv_head, done, policy_);
  }

  const ForwardParams& params_;
  const ForwardParams* maps_;
  Shared& shared_;
  const ptx::CachePolicy policy_;  // of keys and values
  uint32_t query_use_ = 0, key_use_ = 0;
};

}  // namespace ra::hopper::forward
