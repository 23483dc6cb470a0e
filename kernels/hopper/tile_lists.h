// A tile mask as the kernels read it. Rows are queries in the forward pass and keys in the backward pass.
#pragma once

#include "tiles.h"

namespace ra::hopper {

// Whatever is read is clamped, so a corrupt mask cannot lead outside the block.
class TileLists {
 public:
  // The tiles of columns that one tile of rows sees.
  struct alignas(kVectorBytes) List {
    int tile;
    Range entries;
    int lead;
  };

  TileLists(const ra_tile_schedule& schedule, const ra_tile_mask& mask, int64_t rows, int64_t columns)
      : lists_(reinterpret_cast<const List*>(schedule.lists)),
        tiles_(schedule.tiles),
        patterns_(schedule.patterns),
        turns_(schedule.turns),
        bits_(mask.bits),
        row_tiles_(uint32_t(ceil_div<int64_t>(rows, kMaskTile))),
        batch_stride_(mask.batch_stride ? row_tiles_ : 0),
        last_column_tile_(uint32_t((columns - 1) / kMaskTile)),
        entry_count_(int(schedule.entry_count)),
        pattern_count_(uint32_t(schedule.pattern_count)) {}

  RA_INLINE uint32_t row_tiles() const { return row_tiles_; }

  // The `index`th in the order of work.
  RA_INLINE List list(int batch, uint32_t index) const {
    const List found = lists_[batch * batch_stride_ + index];
    return {clamp<int>(found.tile, 0, row_tiles_ - 1),
            {clamp(found.entries.begin, 0, entry_count_), clamp(found.entries.end, 0, entry_count_)},
            found.lead};
  }

  // A kernel's step has `kColumns` of an entry's columns. Steps are counted through all lists.
  template <int kColumns>
  static RA_INLINE Range steps_of(Range entries) {
    return {entries.begin * steps_per_entry(kColumns), entries.end * steps_per_entry(kColumns)};
  }
  template <int kColumns>
  RA_INLINE int first_column(uint32_t step) const {
    const uint32_t tile = tiles_[step / steps_per_entry(kColumns)];
    return (tile < last_column_tile_ ? tile : last_column_tile_) * kMaskTile + step * kColumns % kMaskTile;
  }
  template <int kColumns>
  RA_INLINE int pattern(uint32_t step) const {
    return patterns_[step / steps_per_entry(kColumns)];
  }
  template <int kColumns>
  RA_INLINE uint32_t turn(uint32_t step) const {
    return turns_[step / steps_per_entry(kColumns)];
  }

  RA_INLINE bool is_partial(int pattern) const { return uint32_t(pattern) < pattern_count_; }
  // The words of a partial tile, from a row of the block on.
  RA_INLINE const uint32_t* bits(uint32_t pattern, uint32_t row) const {
    return bits_ + (uint64_t(pattern) * kMaskTile + row % kMaskTile) * kMaskWords;
  }

 private:
  static RA_INLINE constexpr int steps_per_entry(int columns) { return kMaskTile / columns; }

  const List* lists_;
  const int32_t *tiles_, *patterns_, *turns_;
  const uint32_t* bits_;
  uint32_t row_tiles_, batch_stride_, last_column_tile_;
  int entry_count_;
  uint32_t pattern_count_;
};

}  // namespace ra::hopper
