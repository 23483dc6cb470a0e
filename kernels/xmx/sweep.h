// How a tile of rows sweeps over the columns that it sees. A ragged tile is moved back until it ends where its range
// ends, and what it then covers twice is masked, so no load ever leaves a tensor.
#pragma once

#include "../common/intervals.h"
#include "../common/tile_mask.h"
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

// One step's columns, and which of them each row sees.
template <TileShape kShape>
struct Columns : Placement {
  static constexpr int kWords = ceil_div(kShape.columns, kWordBits);
  using Placement::Placement;

  bool masked = false;  // only then are there bits
  Words bits[kWords];   // lane r is for row r, and bit 0 for the column `first`

  // A choice and not a product, because what a masked pair holds may have overflowed.
  RA_INLINE void mask(Fragment& fragment, int down, int across, float hidden) const {
    const Words bit = (Words{} + 1u) << to_words(lane_index() + across * kLanes % kWordBits);
    unrolled<kFragmentRows>([&](int index) RA_LAMBDA {
      const uint32_t of_row = of_lane(bits[across * kLanes / kWordBits], down * kFragmentRows + index);
      fragment[index] = (bit & of_row) != 0 ? fragment[index] : hidden;
    });
  }
};

template <TileShape kShape>
class Sweep {
  static_assert(kMaskTile % kShape.rows == 0 && kMaskTile % kShape.columns == 0, "a step lies in one tile of a mask");

 public:
  // Lane r of `row_of_lane` is the row of `intervals` and `tiles` for row r; only the rows in `counted` matter.
  RA_INLINE Sweep(const Intervals& intervals, const TileMask& tiles, int batch, Ints row_of_lane, Range counted,
                  Share share)
      : tiles_(tiles),
        row_(row_of_lane),
        lo_(per_lane([&](int, int row) RA_LAMBDA { return intervals.of_row(batch, row).begin; }, row_of_lane)),
        hi_(per_lane([&](int, int row) RA_LAMBDA { return intervals.of_row(batch, row).end; }, row_of_lane)),
        // From the lanes and not from memory, so that the compiler knows the loop to be the same on all of them.
        span_{{of_lane(lo_, counted.begin), of_lane(hi_, counted.end - 1)},
              {of_lane(lo_, counted.end - 1), of_lane(hi_, counted.begin)}},
        share_(share) {
    if (!tiles.present()) return;
    const Range entries = tiles.entries_of(batch, of_lane(row_of_lane, counted.begin) / kMaskTile);
    entries_ = {uniform(entries.begin), uniform(entries.end)};
  }

  RA_INLINE bool empty() const { return (tiles_.present() ? entries_ : span_.visible).empty(); }

  RA_INLINE void keep_part(int part, int parts) {
    if (tiles_.present())
      entries_ = part_of(entries_, part, parts, 1);
    else
      span_.visible = part_of(span_.visible, part, parts, kShape.columns);
  }

  // Calls step(columns) for each tile of columns, while the next one of both matrices comes into the cache.
  template <class Step>
  RA_INLINE void run(Matrix first, Matrix second, Step&& step) const {
    const int end = span_.visible.end;
    int entry = entries_.begin;
    for (int begin = tiles_.present() ? first_column(entry) : span_.visible.begin; begin < end;) {
      const Columns<kShape> columns =
          columns_at(begin, tiles_.present() ? uniform(tiles_.pattern(entry)) : RA_FULL_TILE);
      begin += kShape.columns;
      if (tiles_.present() && begin % kMaskTile == 0) begin = first_column(++entry);
      if (begin < end) prefetch(first, second, Placement(begin, kShape.columns, end).first);
      if (!columns.masked || any_lane((columns.bits[0] | columns.bits[columns.kWords - 1]) != 0)) step(columns);
    }
  }

 private:
  RA_INLINE static int uniform(int value) { return of_lane(Ints{} + value, 0); }

  RA_INLINE static Range part_of(Range whole, int part, int parts, int multiple) {
    const int length = round_up(ceil_div(whole.size(), parts), multiple), begin = whole.begin + part * length;
    return {begin, least(whole.end, begin + length)};
  }

  RA_INLINE static uint32_t bits_below(int count) { return count >= kWordBits ? ~0u : (1u << most(count, 0)) - 1; }

  RA_INLINE int first_column(int entry) const {
    return entry < entries_.end ? uniform(tiles_.first_column(entry)) : span_.visible.end;
  }

  RA_INLINE Columns<kShape> columns_at(int begin, int pattern) const {
    Columns<kShape> columns(begin, kShape.columns, span_.visible.end);
    columns.masked =
        pattern != RA_FULL_TILE || columns.first != begin || span_.needs_mask(begin, begin + kShape.columns);
    unrolled<Columns<kShape>::kWords>([&](int word) RA_LAMBDA {
      const int first = columns.first + word * kWordBits, shift = first % kWordBits;
      const auto bits_of = [&](int, int row, int lo, int hi) RA_LAMBDA {
        const uint32_t within = bits_below(hi - first) & ~bits_below(most(lo, begin) - first);
        if (pattern == RA_FULL_TILE) return within;
        // Columns that were moved back begin inside a word.
        const uint32_t low = tiles_.word(pattern, row, first), high = tiles_.word(pattern, row, first + kWordBits);
        return within & (low >> shift | high << 1 << (kWordBits - 1 - shift));
      };
      columns.bits[word] = columns.masked ? per_lane(bits_of, row_, lo_, hi_) : Words{};
    });
    return columns;
  }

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

  const TileMask& tiles_;
  Ints row_, lo_, hi_;
  TileSpan span_;
  Range entries_{};
  Share share_;
};

}  // namespace ra::xmx
