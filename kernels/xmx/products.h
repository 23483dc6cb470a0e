// The two products of attention on tiles of fragments. Operands go from global memory straight to registers.
#pragma once

#include "tensors.h"

namespace ra::xmx {

// Calls body(down, across) for each fragment of a [kRows, kColumns] tile.
template <int kRows, int kColumns, class Body>
RA_INLINE void each_fragment(Body&& body) {
  unrolled<kColumns / kLanes>(
      [&](int across) RA_LAMBDA { unrolled<kRows / kFragmentRows>([&](int down) RA_LAMBDA { body(down, across); }); });
}

template <class Part, int kRows, int kColumns>
using Tile = Part[kRows / kFragmentRows][kColumns / kLanes];

// scores = rows[first_row...] x transpose(columns[first_column...])
template <ra_dtype kDtype, TileShape kShape>
RA_INLINE void mma_transposed(Tile<Fragment, kShape.rows, kShape.columns>& scores, Matrix rows, int first_row,
                              Matrix columns, int first_column) {
  constexpr int kDown = kShape.rows / kFragmentRows;
  Tile<Accumulator, kShape.rows, kShape.columns> sums;
  each_fragment<kShape.rows, kShape.columns>([&](int down, int across) RA_LAMBDA { sums[down][across].clear(); });
  const auto add_at = [&](int dimension) RA_LAMBDA {
    Left<kDtype> left[kDown];
    unrolled<kDown>(
        [&](int down) RA_LAMBDA { left[down].load(rows.at(first_row + down * kFragmentRows, dimension), rows.pitch); });
    unrolled<kShape.columns / kLanes>([&](int across) RA_LAMBDA {
      Right<kDtype, Order::kTransposed> right;
      right.load(columns.at(first_column + across * kLanes, dimension), columns.pitch);
      unrolled<kDown>([&](int down) RA_LAMBDA { sums[down][across].add_product(left[down], right); });
    });
  };
  // Two at a time, so that loads are in flight during a product and whole cache lines are used.
  int dimension = 0;
  do {
    add_at(dimension);
    add_at(dimension + kLanes);
    dimension += 2 * kLanes;
  } while (dimension + kLanes < rows.depth);
  if (dimension < rows.depth) add_at(dimension);
  each_fragment<kShape.rows, kShape.columns>([&](int down, int across)
                                                 RA_LAMBDA { scores[down][across] = sums[down][across].read(); });
}

// A sum of weights x values, for the dimensions [first_dimension, first_dimension + width) of a head.
template <ra_dtype kDtype, TileShape kShape>
class WeightedSum {
  static constexpr int kDown = kShape.rows / kFragmentRows, kAcross = kShape.width / kLanes;

 public:
  RA_INLINE explicit WeightedSum(int first_dimension) : first_dimension_(first_dimension) {
    each_fragment<kShape.rows, kShape.width>([&](int down, int across) RA_LAMBDA { sums_[down][across].clear(); });
  }

  RA_INLINE void add(const Tile<Fragment, kShape.rows, kShape.columns>& weights, Matrix values, int first_token) {
    unrolled<kShape.columns / kLanes>([&](int inner) RA_LAMBDA {
      Left<kDtype> left[kDown];
      unrolled<kDown>([&](int down) RA_LAMBDA { left[down].assign(weights[down][inner]); });
      unrolled<kAcross>([&](int across) RA_LAMBDA {
        // Past the head's end the last fragment is summed again and never stored, which costs less than a branch.
        const int dimension = least(first_dimension_ + across * kLanes, values.depth - kLanes);
        Right<kDtype, Order::kAsIs> right;
        right.load(values.at(first_token + inner * kLanes, dimension), values.pitch);
        unrolled<kDown>([&](int down) RA_LAMBDA { sums_[down][across].add_product(left[down], right); });
      });
    });
  }

  // Lane r of `factors` is for row r.
  RA_INLINE void scale_rows(Floats factors) {
    each_fragment<kShape.rows, kShape.width>([&](int down, int across) RA_LAMBDA {
      Fragment sum = sums_[down][across].read();
      unrolled<kFragmentRows>([&](int row) RA_LAMBDA { sum[row] *= of_lane(factors, down * kFragmentRows + row); });
      sums_[down][across].assign(sum);
    });
  }

  // Calls store_of(row)(dimension, values) for each 16 dimensions of the given rows.
  template <class StoreOf>
  RA_INLINE void store_rows(Range rows, StoreOf&& store_of) {
    unrolled<kDown>([&](int down) RA_LAMBDA {
      Fragment sums[kAcross];
      unrolled<kAcross>([&](int across) RA_LAMBDA { sums[across] = sums_[down][across].read(); });
      const int top = down * kFragmentRows;
      for (int row = most(rows.begin, top); row < least(rows.end, top + kFragmentRows); ++row) {
        const auto store = store_of(row);
        unrolled<kAcross>([&](int across)
                              RA_LAMBDA { store(first_dimension_ + across * kLanes, pick(sums[across], row - top)); });
      }
    });
  }

 private:
  // fragment[row], without the index that would move it from registers to memory.
  RA_INLINE static Floats pick(const Fragment& fragment, int row) {
    Floats picked = fragment[0];
    unrolled<kFragmentRows>([&](int index) RA_LAMBDA { picked = index == row ? fragment[index] : picked; });
    return picked;
  }

  Tile<Accumulator, kShape.rows, kShape.width> sums_;
  int first_dimension_;
};

}  // namespace ra::xmx
