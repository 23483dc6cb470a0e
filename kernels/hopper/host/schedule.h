// How a launch is cut into items, so that small problems too keep every multiprocessor busy.
#pragma once

#include <algorithm>

#include "arguments.h"
#include "driver.h"

namespace ra::hopper {

// Rough times on an H100, in microseconds. They only choose between schedules.
constexpr double kItemTime = 3;          // to start and finish an item
constexpr double kLaunchTime = 3;        // of one more small kernel
constexpr double kHostTime = 40;         // that the host needs for a backward pass. A split would only add to it
constexpr double kByteTime = 1 / 3e6;    // to write or read a byte of partial results
constexpr double kOperationTime = 2e-7;  // of a floating-point operation on one multiprocessor

// Items per multiprocessor beyond which their number no longer matters. It also bounds the partial results' memory.
constexpr int kEnoughWaves = 4;

// Work-groups hold their multiprocessors for the whole launch, so a transfer's kernel would have to wait for its end.
inline int usable_multiprocessors(const ra_block& block) {
  constexpr int64_t kFewestLeft = 4;
  const int64_t left = block.beside_transfers > 0 ? std::max(kFewestLeft, block.beside_transfers) : 0;
  return int(std::max<int64_t>(1, multiprocessors(block) - left));
}

// The row of the `plain` kind, or its general counterpart if the scores need that.
inline const Tiles& tiles_for(const ra_block& block, Kind plain) {
  const Kind general = is_masked(plain) ? Kind::kMaskedGeneral : Kind::kGeneral;
  return kTiles[tiles_index(block.head_dim, block.value_dim, is_plain(block.scores) ? plain : general)];
}

// About how many keys a query sees.
inline int64_t typical_keys(const ra_block& block) {
  const ra_intervals& keys = block.keys_of_query;
  if (keys.lo) return keys.typical_size > 0 ? keys.typical_size : block.keys;
  return Intervals(keys, block.queries, block.keys).of_row(0, int(block.queries / 2)).size();
}

// The mean columns in the list of a tile of `rows`, which are the queries or the keys.
template <class Args>
int64_t typical_listed(const Args& args, int64_t rows) {
  const int64_t lists = (args.key_tiles.batch_stride ? args.block.batch : 1) * ceil_div<int64_t>(rows, kMaskTile);
  return ceil_div(args.schedule.entry_count, lists) * kMaskTile;
}

template <class Args>
int64_t typical_keys(const Args& args) {
  return args.key_tiles.starts ? typical_listed(args, args.block.queries) : typical_keys(args.block);
}

struct Workload {
  int64_t items;
  int64_t steps;        // of the longest item: what its parts share
  double step_time;     // in microseconds
  bool even;            // all items are as long. Otherwise they are taken to average half of the longest
  int64_t part_floats;  // the results of one part of all items
};

struct Split {
  int parts;
  double time;
};

inline double estimate_time(const Workload& work, int64_t parts, int multiprocessors) {
  const double longest = ceil_div(work.steps, parts) * work.step_time + kItemTime;
  const int64_t items = work.items * parts;
  const double time = work.even ? ceil_div<int64_t>(items, multiprocessors) * longest
                                : std::max(longest, (longest + kItemTime) / 2 * items / multiprocessors);
  return parts == 1 ? time : time + kLaunchTime + 2 * parts * work.part_floats * sizeof(float) * kByteTime;
}

inline Split fastest_split(const Workload& work, int multiprocessors) {
  Split best = {1, estimate_time(work, 1, multiprocessors)};
  const auto consider = [&](int64_t parts) {
    if (parts < 2) return;
    const double time = estimate_time(work, parts, multiprocessors);
    if (time < best.time) best = {int(parts), time};
  };
  // Each split that just fills some waves, and those that leave a first wave partly empty.
  const int64_t one_wave = std::min(work.steps, multiprocessors / work.items);
  for (int64_t parts = one_wave; parts > 1; parts /= 2) consider(parts);
  for (int waves = 2; waves <= kEnoughWaves; ++waves) {
    consider(std::min(work.steps, waves * multiprocessors / work.items));
  }
  return best;
}

// The host cannot read a table, which is on the device.
struct Extent {
  int64_t columns;  // the most that a tile of rows may see
  bool even;        // all tiles see about as many
};

inline Extent extent_of(const ra_intervals& intervals, int64_t rows, int64_t columns, int tile_rows) {
  if (intervals.lo) return {columns, rows <= tile_rows};
  const Intervals band(intervals, rows, columns);
  const auto seen_from = [&](int64_t row) { return band.of_tile(0, int(row), tile_rows).visible.size(); };
  const auto [least, most] = std::minmax({seen_from(0), seen_from(rows / 2), seen_from(rows - 1)});
  return {most, least >= most - most / 4};
}

// Nor lists, of which the longest is taken to have twice the mean.
template <class Args>
Extent extent_of_lists(const Args& args, int64_t rows, int64_t columns) {
  return {clamp<int64_t>(2 * typical_listed(args, rows), 1, columns), rows <= kMaskTile};
}

inline WorkOrder order_of(int64_t streams, int64_t tiles, int parts, int64_t section, int64_t last_section) {
  require_within("the number of tiles", streams * tiles * parts, 1, kMaxItems);
  last_section = clamp<int64_t>(last_section, 1, streams);
  return {/*items=*/uint32_t(streams * tiles * parts),
          /*tiles=*/uint32_t(tiles),
          /*parts=*/uint32_t(parts),
          /*section=*/uint32_t(clamp<int64_t>(section, 1, streams)),
          /*early_streams=*/uint32_t(streams - last_section),
          /*last_section=*/uint32_t(last_section),
          /*claimed=*/nullptr};
}

inline int work_groups_for(const WorkOrder& order, int multiprocessors, int cluster = 1) {
  return std::min<int64_t>(order.items, multiprocessors / cluster) * cluster;
}

}  // namespace ra::hopper
