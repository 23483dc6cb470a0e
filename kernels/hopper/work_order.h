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
  uint32_t section;        // streams in each section
  uint32_t short_section;  // streams that are left over. They go first: the last section must even out the load
  uint32_t* claimed;       // 0 before and after the launch. Null when each work-group has just one item

  RA_INLINE Position at(uint32_t item) const {
    const uint32_t part = item % parts;
    uint32_t index = item / parts, first_stream = 0, streams = short_section;
    if (index >= short_section * tiles) {
      index -= short_section * tiles;
      first_stream = short_section + index / (section * tiles) * section;
      index %= section * tiles;
      streams = section;
    }
    return {int(first_stream + index % streams), int(index / streams), int(part)};
  }
};

}  // namespace ra::hopper
