// Which columns a row, or a tile of rows, sees. Rows are queries in the forward pass and keys in the backward pass.
#pragma once

#include "basics.h"

namespace ra {

struct TileSpan {
  Range visible;   // columns outside it are never loaded
  Range unmasked;  // every row of the tile sees these; may be empty

  RA_INLINE bool needs_mask(int begin, int end) const { return begin < unmasked.begin || end > unmasked.end; }
};

class Intervals {
 public:
  Intervals(const ra_intervals& source, int64_t rows, int64_t columns)
      : lo_(source.lo),
        hi_(source.hi),
        batch_stride_(source.batch_stride),
        lo_shift_(int(clamp(source.lo_shift, -rows, columns))),
        hi_shift_(int(clamp(source.hi_shift, -rows, columns))),
        rows_(int(rows)),
        columns_(int(columns)) {}

  RA_INLINE bool has_table() const { return lo_; }

  // A row past the end sees nothing. Tables are clamped, so a corrupt one cannot lead outside the block.
  RA_INLINE Range of_row(int batch, int row) const {
    if (row >= rows_) return {columns_, columns_};
    const int64_t entry = batch * batch_stride_ + row;
    const int lo = lo_ ? lo_[entry] : row + lo_shift_, hi = lo_ ? hi_[entry] : row + hi_shift_;
    return {clamp(lo, 0, columns_), clamp(hi, 0, columns_)};
  }

  // For the rows of [first_row, first_row + count) that exist.
  RA_INLINE TileSpan of_tile(int batch, int first_row, int count) const {
    const int last_row = (first_row + count < rows_ ? first_row + count : rows_) - 1;
    const Range first = of_row(batch, first_row), last = of_row(batch, last_row);
    return {{first.begin, last.end}, {last.begin, first.end}};
  }

 private:
  const int32_t *lo_, *hi_;
  int64_t batch_stride_;
  int lo_shift_, hi_shift_, rows_, columns_;
};

}  // namespace ra
