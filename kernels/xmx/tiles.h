// Every size that the matrix kernels are tuned by, with the hardware limit behind it.
#pragma once

#include <array>

#include "../common/basics.h"

namespace ra::xmx {

// One product is [8, 16] x [16, 16], shared by the 16 lanes of a sub-group: the shape of the `dpas` instruction on Max
// and Battlemage GPUs, which AMX can do too.
constexpr int kLanes = 16;
constexpr int kFragmentRows = 8;

// What one sub-group works on. Rows are queries, except where dk and dv are summed: there they are keys.
struct TileShape {
  int rows;     // at most kLanes, so that lane r can hold what belongs to row r
  int columns;  // of scores, per step
  int width;    // of the head, per sweep over the columns; a wider head takes several sweeps
};

struct TileShapes {
  TileShape forward, query_gradient, key_gradients;
};

// A thread has 256 registers of 16 floats. The sums take 128 at most, the scores and their gradients 64, and the rest
// holds operands on their way in.
constexpr TileShapes kNarrowHeads = {{16, 64, 64}, {16, 32, 64}, {16, 16, 64}};
constexpr TileShapes kWideHeads = {{16, 32, 128}, {16, 16, 128}, {8, 32, 128}};
constexpr int kRegisters = 256;
constexpr int kMaxHeadDim = 256;

// Neighbouring tiles read the same columns, so they run on one core and share its cache and the prefetching.
constexpr int kSubGroupsPerWorkGroup = 8;

// Up to this many queries, the heads that share a KV head share a tile.
constexpr int kFewQueries = 64;
// Keys are split until there is a sub-group for each thread of a Max 1550 stack, in runs that are worth their merge.
constexpr int kSubGroupsToFill = 2048;
constexpr int kLeastKeysPerSplit = 256;

// A 2D block load needs rows that are 64 bytes to 16 MiB apart. The compiler rounds the address down to 64 bytes and
// declares the rows to be as wide as they are apart, so at the least pitch only 32-byte alignment stays inside them.
constexpr int kLeastPitch = 32, kMostPitch = 1 << 23, kLoadAlignment = 16;  // in elements
constexpr int kPrefetchRows = 16, kPrefetchWidth = 32;

using Element = uint16_t;  // the bits of a bf16 or an fp16

// How a right-hand operand lies in memory.
enum class Order { kAsIs, kTransposed };

// A launch has one sub-group for each (batch, head, tile).
struct Grid {
  int batch, heads, tiles;
};
struct Task {
  int batch, head, tile;
};

}  // namespace ra::xmx
