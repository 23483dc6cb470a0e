// How a tile of rows sweeps over the columns that it sees. A ragged tile is moved back until it ends where its range
// ends, and what it then covers twice is masked, so no load ever leaves a tensor.
#pragma once

#include "../common/intervals.h"
#include "tensors.h"

namespace ra::xmx {

struct Placement {
  int first;    // where the loads start
  Range fresh;  // what no earlier tile covered

  RA_INLINE Placement(int begin, int size, int end)
      : first(most(least(begin, end - size), 0)), fresh{begin, least(begin + size, end)} {}

  RA_INLINE Range fresh_in_tile() const { return {fresh.begin - first, fresh.end - first}; }
};

// Which of the sub-groups that sweep over the same columns this one is.
struct Share {
  int index, count;

  RA_INLINE Share(int tile, int tiles) : count(least(tiles, kSubGroupsPerWorkGroup)) { index = tile % count; }
};

template <TileShape kShape>
class Sweep {
 public:
  // Lane r of `row_of_lane` is the entry of `intervals` for row r; only the rows in `counted` matter.
  RA_INLINE Sweep(const Intervals& intervals, int batch, Ints row_of_lane, Range counted, Share share)
      : lo_(per_lane([&](int, int row) RA_LAMBDA { return intervals.of_row(batch, row).begin; }, row_of_lane)),
        hi_(per_lane([&](int, int row) RA_LAMBDA { return intervals.of_row(batch, row).end; }, row_of_lane)),
        // From the lanes and not from memory, so that the compiler knows the loop to be the same on all of them.
        span_{{of_lane(lo_, counted.begin), of_lane(hi_, counted.end - 1)},
              {of_lane(lo_, counted.end - 1), of_lane(hi_, counted.begin)}},
        share_(share) {}

  RA_INLINE bool empty() const { return span_.visible.empty(); }

  RA_INLINE void keep_part(int part, int parts) {
    Range& visible = span_.visible;
    const int length = round_up(ceil_div(visible.size(), parts), kShape.columns);
    visible.begin += part * length;
    visible.end = least(visible.end, visible.begin + length);
  }

  // Calls step(placement) for each tile of columns, while the next one of both matrices comes into the cache.
  template <class Step>
  RA_INLINE void run(Matrix first, Matrix second, Step&& step) const {
    const Range visible = span_.visible;
    for (int begin = visible.begin; begin < visible.end; begin += kShape.columns) {
      const int next = begin + kShape.columns;
      if (next < visible.end) prefetch(first, second, Placement(next, kShape.columns, visible.end).first);
      step(Placement(begin, kShape.columns, visible.end));
    }
  }

  RA_INLINE bool needs_mask(Placement columns) const {
    return columns.first != columns.fresh.begin || span_.needs_mask(columns.first, columns.first + kShape.columns);
  }

  // A choice and not a product, because what a masked pair holds may have overflowed.
  RA_INLINE void mask(Fragment& fragment, Placement columns, int down, int across, float masked) const {
    const Ints column = columns.first + across * kLanes + lane_index();
    const Ints fresh_column = column < columns.fresh.begin ? -1 : column;
    unrolled<kFragmentRows>([&](int index) RA_LAMBDA {
      const int row = down * kFragmentRows + index, lo = of_lane(lo_, row), hi = of_lane(hi_, row);
      const auto seen = fresh_column >= lo && fresh_column < hi;
      fragment[index] = seen ? fragment[index] : masked;
    });
  }

 private:
  RA_INLINE void prefetch(Matrix first, Matrix second, int first_token) const {
    constexpr int kDown = kShape.columns / kPrefetchRows;
    const int blocks = kDown * ceil_div(first.depth, kPrefetchWidth);
    for (int block = share_.index; block < blocks; block += share_.count) {
      const int token = first_token + block % kDown * kPrefetchRows;
      const int dimension = least(block / kDown * kPrefetchWidth, first.depth - kPrefetchWidth);
      prefetch_block(first.at(token, dimension), first.pitch);
      prefetch_block(second.at(token, dimension), second.pitch);
    }
  }

  Ints lo_, hi_;
  TileSpan span_;
  Share share_;
};

}  // namespace ra::xmx
