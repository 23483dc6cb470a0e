// The order in which work-groups take their work.
#pragma once

#include "../common/basics.h"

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

}  // namespace ra::hopper
