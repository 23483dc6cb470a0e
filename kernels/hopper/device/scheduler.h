// Hands out the items of a launch.
#pragma once

#include "pipeline.h"

namespace ra::hopper {

constexpr int kNoMoreItems = -1;  // in place of an item's steps

// Items of work, from the thread that finds them to the other warps. Work-groups stay for the whole launch and claim
// items as they become free, so uneven tiles, or a multiprocessor that is busy elsewhere, cost little.
template <class Item>
class TileScheduler {
 public:
  RA_INLINE void init(int readers) {
    handover_.init(1, readers);
    wanted_.init(1);
    relay_.init(1, 1);
  }

  // Sends items until `find`, which fills one in, says that none is left.
  template <class Find>
  RA_INLINE void serve(Find find) {
    for (uint32_t use = 0;; ++use) {
      wanted_.sleep((use + 1) % 2);
      handover_.wait_until_empty(use);
      Item& item = slots_[handover_.stage(use)];
      item.number = use;
      const bool found = find(use, item);
      if (!found) item.steps = kNoMoreItems;
      use = item.number;  // which frees a register meanwhile
      handover_.full(use).arrive();
      if (!found) return ptx::launch_dependents();
    }
  }

  // The order's items, whole. The kernel's describe() fills one in, and says whether it needs any work.
  // In a cluster the first work-group claims for both.
  template <class Params>
  RA_INLINE void serve(const Params& params, uint32_t cluster) {
    const WorkOrder& order = params.order;
    const bool follows = cluster > 1 && ptx::cluster_rank() > 0;
    bool first = true;
    serve([&](uint32_t use, Item& item) RA_LAMBDA {
      uint32_t index;
      do {
        index = follows ? take_relayed(use, order) : claim(order, first, cluster);
        first = false;
      } while (index < order.items && !describe(params, index, item));
      if (cluster > 1 && !follows) relay(use, index);
      return index < order.items;
    });
  }

  RA_INLINE const Item& receive(uint32_t use) {
    handover_.wait_until_full(use);
    return slots_[handover_.stage(use)];
  }
  RA_INLINE void release(uint32_t use) { handover_.release_as_thread(use); }

  // By the producer, when it has started an item's last load. Claiming sooner would upset the balance.
  RA_INLINE void ask_for_next() { wanted_.arrive(); }

 private:
  // Every cluster claims once past the end, so the last claim of all takes the counter back to 0.
  static RA_INLINE uint32_t claim(const WorkOrder& order, bool first, uint32_t cluster) {
    if (!order.claimed) return first ? work_group_index() / cluster : order.items;
    return ptx::count_up(order.claimed, order.items + work_group_count() / cluster - 1);
  }

  RA_INLINE void relay(uint32_t use, uint32_t index) {
    static_assert(kClusterSize == 2);
    relay_.wait_until_empty(use);
    ptx::send(1, &relayed_, index, relay_.full(use));
  }

  RA_INLINE uint32_t take_relayed(uint32_t use, const WorkOrder& order) {
    relay_.full(use).arrive_expecting(sizeof(relayed_));
    relay_.wait_until_full(use);
    const uint32_t index = relayed_;
    relay_.empty(use).arrive_in(0, index < order.items);  // after the last, the sender may be gone
    return index;
  }

  Pipeline<2> handover_;
  Pipeline<1> relay_;
  ptx::Barrier wanted_;
  uint32_t relayed_;
  Item slots_[2];
};

}  // namespace ra::hopper
