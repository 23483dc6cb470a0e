// The order in which work-groups take their work.
#pragma once

#include "tiles.h"

namespace ra::hopper {

// An item is one part of one tile of one stream, and a stream is a batch row with some heads. Streams come in sections,
// so that work-groups that run together read the same data from L2. A section runs tile by tile, the longest tiles of a
// causal mask first, so that work-groups finish together. Items with a lower tile of the same stream come earlier.
struct WorkOrder {
  struct Position {
    int stream, tile, part;
  };

  uint32_t items, tiles, parts;
  uint32_t section;        // streams in each section but the last, or as many as are left before that
  uint32_t early_streams;  // those before the last section,
  uint32_t last_section;   // which must be large enough to even out the load
  uint32_t* claimed;       // 0 before and after the launch. Null when each work-group has just one item

  RA_INLINE Position at(uint32_t item) const {
    const Section around = section_of(item);
    const uint32_t index = item / parts - around.first_stream * tiles;
    return {int(around.first_stream + index % around.streams), int(index / around.streams), int(item % parts)};
  }

  // The first item of a later tile in the section of `item`. Past its last tile that is the next section's first.
  RA_INLINE uint32_t start_of_tile(uint32_t item, uint32_t tile) const {
    const Section around = section_of(item);
    return (around.first_stream * tiles + tile * around.streams) * parts;
  }

 private:
  struct Section {
    uint32_t first_stream, streams;
  };

  RA_INLINE Section section_of(uint32_t item) const {
    const uint32_t first = item / (section * tiles * parts) * section;
    if (item >= early_streams * tiles * parts) return {early_streams, last_section};
    return {first, early_streams - first < section ? early_streams - first : section};
  }
};

// Some steps of an item of the backward kernel.
struct alignas(kVectorBytes) Piece {
  uint32_t item;
  int slot;
  uint32_t first_step, steps;
};

constexpr int kFewestSteps = 4;  // of a piece, which costs about as much again to start and finish

// Where the backward kernel's work-groups share out their work; see device/backward_pieces.h. It is all zeros before
// and after a launch.
struct WorkBoard {
  static constexpr int kSlots = 144;   // one for each work-group, and no Hopper has more multiprocessors
  static constexpr int kPlaces = 512;  // in the queue
  static constexpr int kStreams = 16;  // the latest to have begun

  struct Meeting {
    uint32_t arrived, added;  // the steps of the pieces that have ended, and of those that are in the slot's sum
  };

  uint32_t progress;  // steps that all work-groups together have loaded
  alignas(64) uint32_t tickets;
  uint32_t left;                     // work-groups that have found no more work
  uint64_t tally;                    // the tickets that are settled, and in the high word the pieces that were queued
  uint64_t stream_starts[kStreams];  // 1 + the stream in the high word, and the clock when it began
  Piece queue[kPlaces];
  Meeting meetings[kSlots][BackwardTile::kWarps];
};

}  // namespace ra::hopper
