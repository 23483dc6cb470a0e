// The entries of a general mask. Rows are queries in the forward pass and keys in the backward pass.
#pragma once

#include "basics.h"

namespace ra {

constexpr int kMaskTile = RA_MASK_TILE, kMaskWords = RA_MASK_WORDS, kWordBits = kMaskTile / kMaskWords;

class TileMask {
 public:
  explicit TileMask(const ra_tile_mask& source) : source_(source) {}

  RA_INLINE bool present() const { return source_.starts; }

  RA_INLINE Range entries_of(int batch, int row_tile) const {
    const int32_t* starts = source_.starts + batch * source_.batch_stride + row_tile;
    return {starts[0], starts[1]};
  }

  // The first of the entries whose tile ends after `column`, or else their end.
  RA_INLINE int first_reaching(Range entries, int column) const {
    while (!entries.empty()) {
      const int middle = entries.begin + entries.size() / 2;
      if (source_.tiles[middle] < column / kMaskTile)
        entries.begin = middle + 1;
      else
        entries.end = middle;
    }
    return entries.begin;
  }

  RA_INLINE int first_column(int entry) const { return source_.tiles[entry] * kMaskTile; }
  RA_INLINE int pattern(int entry) const { return source_.patterns[entry]; }

  // The word that holds the bit of this row and column of the whole mask.
  RA_INLINE uint32_t word(int pattern, int row, int column) const {
    return source_.bits[(int64_t(pattern) * kMaskTile + row % kMaskTile) * kMaskWords + column % kMaskTile / kWordBits];
  }

 private:
  ra_tile_mask source_;
};

}  // namespace ra
