// Cuts the backward kernel's last items into pieces, so that all work-groups end together. An item can be a quarter of
// a work-group's whole load, and with a table only the device knows how long each is.
//
// A work-group takes no more of an item than its share of the steps that the launch has left, and queues the rest for
// those that find no new item. Whichever piece of an item ends last stores the sum of their dk and dv.
#pragma once

#include "backward_producer.h"

namespace ra::hopper::backward {

RA_INLINE uint32_t consumer_thread() { return thread_index() - kGroupThreads; }

// By the consumers, while they wait for their first item.
RA_INLINE void count_steps(const BackwardParams& params, Shared& shared) {
  uint32_t tiles = 0;
  RA_NO_UNROLL for (uint32_t first = 0; first < params.sizes.batch * params.order.tiles; first += kConsumerThreads) {
    const uint32_t index = first + consumer_thread();
    const int batch = index / params.order.tiles, tile = index % params.order.tiles;
    if (batch < params.sizes.batch) tiles += count_query_tiles(params, batch, tile);
  }
  tiles = sum_over_lanes<kWarpSize>(tiles);
  if (lane_index() == 0) shared.steps_counted[consumer_thread() / kWarpSize] = tiles * params.sizes.heads;
  shared.counted.arrive_once_per_warp();
}

// Finds a work-group's items. Tickets stand for the order's items, and then for the places in the queue. A ticket is
// settled once its holder has queued what it will not do itself.
class Claimer {
 public:
  RA_INLINE Claimer(const BackwardParams& params, Shared& shared) : params_(params), shared_(shared) {}

  RA_INLINE bool find(Item& item) {
    do {
      const uint32_t ticket = ptx::fetch_add(&board().tickets, 1);
      Piece piece = {ticket, kNoSlot, 0, 0};
      if (ticket >= params_.order.items && !receive(ticket - params_.order.items, piece)) return leave(), false;
      item.slot = piece.slot;
      item.first_step = piece.first_step;
      item.index = piece.item;
      item.steps = piece.steps;
      spare_registers();
      describe(params_, item);
      spare_registers();
      if (item.steps == 0) item.steps = item.all_steps;
      uint32_t progress = 0;
      if (item.steps > kFewestSteps) {
        progress = ptx::load_latest(&board().progress);
        item.phase += age_of_stream(item, progress / work_group_count()) - item.first_step;
      }
      if (params_.cuts_items) cut(item, progress);
    } while (item.steps == 0 && opaque(params_.accumulate));  // zeros need to be written, but not added
    return true;
  }

 private:
  static constexpr uint64_t kOneQueued = 1ull << 32;  // in WorkBoard::tally

  RA_INLINE WorkBoard& board() const { return *opaque(params_.state.board); }

  // The steps since the stream's first item was claimed. Claims that race here read about the same clock.
  RA_INLINE uint32_t age_of_stream(const Item& item, uint32_t clock) const {
    const uint32_t name = item.batch * params_.sizes.kv_heads + item.kv_head + 1;
    uint64_t* start = board().stream_starts + name % WorkBoard::kStreams;
    const uint64_t noted = ptx::load_latest(start);
    if (noted >> 32 == name) return __builtin_elementwise_max(int(clock - uint32_t(noted)), 0);
    ptx::publish(start, uint64_t(name) << 32 | clock);
    return 0;
  }

  // Waits until the place is filled, or all tickets are settled without that. Those that it waits for are held by
  // work-groups that are running, so the wait is short.
  RA_INLINE bool receive(uint32_t place, Piece& piece) const {
    if (!params_.cuts_items || place >= WorkBoard::kPlaces) return false;
    for (;;) {
      const uint64_t tally = ptx::load_latest(&board().tally);
      piece = ptx::load_latest(board().queue + place);
      if (piece.steps) break;
      if (uint32_t(tally) == params_.order.items + tally / kOneQueued) return false;
    }
    ptx::publish(board().queue + place, Piece{});
    return true;
  }

  // This is only a guess at the time that is left: one that is wrong, as after an overflow, costs speed alone.
  RA_INLINE uint32_t share_after(uint32_t progress) const {
    shared_.counted.wait(0);
    uint32_t left = -progress;
    RA_UNROLL for (uint32_t steps : shared_.steps_counted) left += steps;
    return __builtin_elementwise_max(left / work_group_count(), uint32_t(kFewestSteps));
  }

  RA_INLINE void cut(Item& item, uint32_t progress) {
    const bool needs_slot = item.slot == kNoSlot && params_.piece_sums;
    const uint32_t share = share_after(progress);
    if (uint32_t(item.steps) < share + kFewestSteps || (needs_slot && shared_.slot_used))
      return ptx::add(&board().tally, 1);

    // The last piece has what is over, and may be cut again.
    uint32_t pieces = __builtin_elementwise_max(item.steps / share - 1, 1u);
    uint32_t place = ptx::fetch_add(&board().tally, pieces * kOneQueued + 1) / kOneQueued;
    if (place + pieces > WorkBoard::kPlaces) return ptx::add(&board().tally, pieces);
    if (needs_slot) item.slot = work_group_index(), shared_.slot_used = true;
    RA_NO_UNROLL for (uint32_t first = share; pieces > 0; first += share) {
      const uint32_t steps = --pieces > 0 ? share : item.steps - first;
      ptx::publish(board().queue + place++, Piece{item.index, item.slot, item.first_step + first, steps});
    }
    item.steps = share;
  }

  // The last to leave clears the board for the next launch.
  RA_INLINE void leave() const {
    ptx::fence();
    if (ptx::count_up(&board().left, work_group_count() - 1) < work_group_count() - 1) return;
    ptx::fence();
    board().tickets = board().progress = board().tally = 0;
    RA_UNROLL for (uint64_t& start : board().stream_starts) start = 0;
  }

  const BackwardParams& params_;
  Shared& shared_;
};

// Calls `access` with each four of a thread's dk and dv, and their place in a slot, which has the order of the
// registers.
template <class Consumer, class Access>
RA_INLINE void for_each_in_slot(const BackwardParams& params, uint32_t slot, Consumer& consumer, Access access) {
  constexpr int kValuesAtOnce = 48;  // there are no registers to load more
  constexpr int kSlotVectors = kKeys * (kHeadDim + kValueDim) / 4, kOfFirstGroup = kKeys * kValueDim / 4;
  Floats4* vector = reinterpret_cast<Floats4*>(params.piece_sums) + slot * kSlotVectors +
                    consumer_thread() / kGroupThreads * kOfFirstGroup + thread_index() % kGroupThreads;
  consumer.for_each_sum([&](auto& sum) RA_LAMBDA {
    RA_UNROLL for (int index = 0; index < kThreadRows * sum.kSlots; index += 4, vector += kGroupThreads) {
      if (index % kValuesAtOnce == 0) shared_memory<Shared>().split_block();
      access(vector, sum.values + index);
    }
  });
}

// Adds up the pieces of an item, each warp on its own. Returns whether this piece was the last, and so now has the sum.
// Those that it waits for are past their last step. All lanes take each branch together: otherwise ptxas would keep the
// main loop's addresses in ordinary registers, and spill.
template <class Consumer>
RA_INLINE bool join_pieces(const BackwardParams& params, const Item& item, Consumer& consumer) {
  const uint32_t slot = item.slot, steps = lane_index() == 0 ? item.steps : 0;
  const auto meeting = [&]() RA_LAMBDA {
    return &params.state.board->meetings[item.slot][consumer_thread() / kWarpSize];
  };
  const uint32_t before = uniform(ptx::fetch_add(&meeting()->arrived, steps, steps > 0));
  const bool last = uniform(before + steps == item.all_steps);
  while (before > 0 && ptx::any_lane(ptx::load_acquire(&meeting()->added) < (last ? before : 1))) continue;
  const auto four_of = [](const float* values)
                           RA_LAMBDA { return Floats4{values[0], values[1], values[2], values[3]}; };
  if (last) {
    for_each_in_slot(params, slot, consumer, [](const Floats4* vector, float* values) RA_LAMBDA {
      const Floats4 four = *vector;
      RA_UNROLL for (int index = 0; index < 4; ++index) values[index] += four[index];
    });
    if (steps > 0) *meeting() = {};
    return true;
  }
  if (before == 0)
    for_each_in_slot(params, slot, consumer,
                     [&](Floats4* vector, float* values) RA_LAMBDA { *vector = four_of(values); });
  else
    for_each_in_slot(params, slot, consumer,
                     [&](Floats4* vector, float* values) RA_LAMBDA { ptx::add_four(vector, four_of(values)); });
  sync_warp();
  ptx::fence();
  ptx::fetch_add(&meeting()->added, steps, steps > 0);
  return false;
}

}  // namespace ra::hopper::backward
