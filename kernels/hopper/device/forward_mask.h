// Which keys a forward consumer's rows see, as an item's steps go by: from intervals, or from a tile mask.
#pragma once

#include "forward_producer.h"

namespace ra::hopper::forward {

class IntervalMask {
 public:
  RA_INLINE void begin(const Item& item) {
    key_ = uniform(item.first_key);
    unmasked_ = {uniform(item.unmasked.begin), uniform(item.unmasked.end)};
  }
  RA_INLINE void set_row(const ForwardParams& params, const Item& item, int row, int query) {
    seen_[row] = params.keys_of_query.of_row(item.batch, query);
  }
  RA_INLINE void start(const ForwardParams&) {}

  // The first of the current step.
  RA_INLINE int key() const { return key_; }

  // Hides the current step's unseen keys, and moves on to the next step.
  template <int kKeys>
  RA_INLINE void apply(const ForwardParams&, Accumulator<kKeys>& scores) {
    const int key = key_;
    key_ += kKeys;
    if (key >= unmasked_.begin && key + kKeys <= unmasked_.end) return;
    RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      scores.fill_outside(row, SlotMask<kKeys>(Range{seen_[row].begin - key, seen_[row].end - key}), -kInfinity);
    }
  }

 private:
  int key_;
  Range seen_[kThreadRows], unmasked_;
};

// A step's bits are loaded a step ahead, and its pattern two, so that no step waits for memory.
class ListedMask {
 public:
  RA_INLINE void begin(const Item& item) {
    next_step_ = uniform(item.first_step);
    last_step_ = uniform(item.first_step + item.steps - 1);
    next_pattern_ = item.first_pattern;
  }
  RA_INLINE void set_row(const ForwardParams&, const Item&, int row, int query) { query_[row] = query; }
  RA_INLINE void start(const ForwardParams& params) { advance(params.key_tiles); }

  RA_INLINE int key() const { return key_; }

  template <int kKeys>
  RA_INLINE void apply(const ForwardParams& params, Accumulator<kKeys>& scores) {
    if (partial_) {
      RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        scores.fill_outside(row, SlotMask<kKeys>(words_[row]), -kInfinity);
      }
    }
    advance(params.key_tiles);
  }

 private:
  static constexpr int kKeys = kForward.keys;

  // Past the item's last step it stays there.
  RA_INLINE void advance(const TileLists& lists) {
    partial_ = lists.is_partial(next_pattern_);
    if (partial_) {
      RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        words_[row] = MaskWords<kKeys>::from(lists.bits(next_pattern_, query_[row]), next_step_ * kKeys);
      }
    }
    if (kGeneral) key_ = lists.first_column<kKeys>(next_step_);
    next_step_ += next_step_ < last_step_;
    next_pattern_ = lists.pattern<kKeys>(next_step_);
  }

  uint32_t next_step_, last_step_;
  int next_pattern_, query_[kThreadRows];
  // Of the current step:
  int key_ = 0;
  bool partial_;
  MaskWords<kKeys> words_[kThreadRows];
};

using Mask = std::conditional_t<kMasked, ListedMask, IntervalMask>;

}  // namespace ra::hopper::forward
