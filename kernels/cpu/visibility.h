// Which columns some rows see, by intervals or by a tile mask. The passes take columns block by block, and with a tile
// mask a block lies within one tile and begins at a whole word of its bits.
#pragma once

#include "../common/intervals.h"
#include "../common/tile_mask.h"
#include "vector.h"

namespace ra::cpu {

struct Visibility {
  Intervals intervals;  // with a tile mask, they hold all columns
  TileMask tiles;

  // The size for blocks that is nearest above `wanted`. It is at most kMaskTile.
  RA_INLINE int block_size(int wanted) const {
    return !tiles.present() ? wanted : wanted > kMaskTile / 2 ? kMaskTile : kMaskTile / 2;
  }

  // The first column from `column` on that is in a tile of these rows; if there is none, one beyond all.
  RA_INLINE int skip_ahead(int batch, Range rows, int column) const {
    if (!tiles.present()) return column;
    int first = RA_MAX_TOKENS;
    for (int row_tile = rows.begin / kMaskTile; row_tile * kMaskTile < rows.end; ++row_tile) {
      const Range entries = tiles.entries_of(batch, row_tile);
      const int entry = tiles.first_reaching(entries, column);
      if (entry < entries.end) first = least(first, tiles.first_column(entry));
    }
    return most(first, column);
  }

  // The end of the last such column before `end`, or 0.
  RA_INLINE int skip_back(int batch, Range rows, int end) const {
    if (!tiles.present()) return end;
    int last = 0;
    for (int row_tile = rows.begin / kMaskTile; row_tile * kMaskTile < rows.end; ++row_tile) {
      const Range entries = tiles.entries_of(batch, row_tile);
      const int entry = tiles.first_reaching(entries, round_up(end, kMaskTile)) - 1;
      if (entry >= entries.begin) last = most(last, tiles.first_column(entry) + kMaskTile);
    }
    return least(last, end);
  }

  // These rows see no column outside it.
  RA_INLINE Range extent(int batch, Range rows) const {
    const Range visible = intervals.of_tile(batch, rows.begin, rows.size()).visible;
    return {skip_ahead(batch, rows, visible.begin), skip_back(batch, rows, visible.end)};
  }
};

// What the lanes of one panel see of one block.
struct BlockView {
  Range columns;  // no lane sees any other
  bool masked;    // some lane does not see them all. Only then are there bits
  int first;      // the column of bit 0
  Words bits[kPanelVectors][kMaskWords];

  RA_INLINE Floats select(int part, int column, Floats seen, Floats hidden) const {
    const uint32_t bit = column - first;
    return (bits[part][bit / kWordBits] & 1u << bit % kWordBits) != 0 ? seen : hidden;
  }
};

// One row on each lane of a panel. They rise, and lie in one tile of a tile mask.
class PanelRows {
 public:
  template <class RowOfLane>
  RA_INLINE void start(const Visibility& visibility, int batch, int count, RowOfLane row_of_lane) {
    batch_ = batch, count_ = count;
    for (int part = 0; part < kPanelVectors; ++part) lo_[part] = hi_[part] = Ints{};
    for (int lane = 0; lane < count; ++lane) {
      const Range sees = visibility.intervals.of_row(batch, rows_[lane] = row_of_lane(lane));
      lo_[lane / kLanes][lane % kLanes] = sees.begin, hi_[lane / kLanes][lane % kLanes] = sees.end;
    }
    span_ = visibility.intervals.of_tile(batch, rows_[0], rows_[count - 1] - rows_[0] + 1);
  }

  // For a unit that takes columns kStep at a time. It also adds up lanes without a row, so those count as masked.
  template <int kStep>
  RA_INLINE void look_at(const Visibility& visibility, Range block, BlockView& view) const {
    view.first = block.begin, view.masked = kStep > 1 && count_ < kPanel;
    if (visibility.tiles.present()) return look_at_tile<kStep>(visibility.tiles, block, view);
    view.columns = in_steps<kStep>(block, span_.visible);
    if (view.columns.empty()) return;
    view.masked |= span_.needs_mask(view.columns.begin, view.columns.end);
    for (int word = 0; view.masked && word * kWordBits < block.size(); ++word)
      for (int part = 0; part < kPanelVectors; ++part) {
        const int first = block.begin + word * kWordBits;
        view.bits[part][word] = bits_below(hi_[part] - first) & ~bits_below(lo_[part] - first);
      }
  }

 private:
  RA_INLINE static Words bits_below(Ints count) {
    const Words some = (splat(1u) << (Words(most(count, Ints{})) & (kWordBits - 1))) - 1u;
    return count < kWordBits ? some : ~Words{};
  }

  template <int kStep>
  RA_INLINE static Range in_steps(Range block, Range seen) {
    seen = intersect(block, seen);
    return seen.empty() ? seen : Range{seen.begin - (seen.begin - block.begin) % kStep, seen.end};
  }

  template <int kStep>
  RA_INLINE void look_at_tile(const TileMask& tiles, Range block, BlockView& view) const {
    const Range entries = tiles.entries_of(batch_, rows_[0] / kMaskTile);
    const int entry = tiles.first_reaching(entries, block.begin);
    const bool listed = entry < entries.end && tiles.first_column(entry) <= block.begin;
    view.columns = listed ? block : Range{};
    if (!listed || (tiles.pattern(entry) == RA_FULL_TILE && !view.masked)) return;
    Range seen{block.end, block.begin};
    for (int word = 0; word * kWordBits < block.size(); ++word) {
      const int first = block.begin + word * kWordBits, pattern = tiles.pattern(entry);
      uint32_t by_any = 0, by_all = ~0u;
      for (int part = 0; part < kPanelVectors; ++part) view.bits[part][word] = Words{};
      for (int lane = 0; lane < count_; ++lane) {
        const uint32_t bits = pattern == RA_FULL_TILE ? ~0u : tiles.word(pattern, rows_[lane], first);
        view.bits[lane / kLanes][word][lane % kLanes] = bits, by_any |= bits, by_all &= bits;
      }
      view.masked |= by_all != ~0u;
      if (by_any) seen = {least(seen.begin, first + __builtin_ctz(by_any)), first + kWordBits - __builtin_clz(by_any)};
    }
    view.columns = in_steps<kStep>(block, seen);
  }

  Ints lo_[kPanelVectors], hi_[kPanelVectors];
  int rows_[kPanel], batch_, count_;
  TileSpan span_;
};

}  // namespace ra::cpu
