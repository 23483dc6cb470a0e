// The one table of tile sizes, and the hardware limits behind it.
#pragma once

#include "../common/basics.h"

namespace ra::hopper {

constexpr int kWarpSize = 32;
constexpr int kGroupWarps = 4;  // a warp group issues matrix products together
constexpr int kGroupThreads = kGroupWarps * kWarpSize;
constexpr int kGroupRows = 64;     // every matrix product has this many rows
constexpr int kPanelColumns = 64;  // a swizzled row of shared memory is 128 bytes
constexpr int kVectorBytes = 16;   // the widest access, and TMA's alignment
constexpr int kElementBytes = 2;
constexpr int kVectorElements = kVectorBytes / kElementBytes;
constexpr int kSharedBytes = 227 * 1024;
constexpr int kChunk = 8;  // register layouts and the swizzle are made of 8 x 8 pieces
constexpr int kNarrowKeys = 64;
constexpr int kMaxHeadDim = 256;
constexpr int kPassThreads = 256;  // in the small kernels before and after the two large ones
constexpr int kFinishPadding = 8;  // elements after each row of dq in shared memory, which spread it over the banks

// A work-group is one producer warp group and `groups` consumers, each with 64 rows.
struct ForwardTile {
  int groups, keys, stages;
  int narrow_starts;  // an item's first tile may instead have kNarrowKeys, or up to this many times as many

  constexpr int rows() const { return groups * kGroupRows; }
  constexpr int threads() const { return (groups + 1) * kGroupThreads; }
};

// Two consumer warp groups take 64 keys each, or the same 64 keys and half of the columns each.
struct BackwardTile {
  static constexpr int kGroups = 2;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  int keys, queries, stages;
  // The groups take turns at the arithmetic of a step. Where that is short, a turn includes the products before it.
  bool turn_starts_early;
};

enum class Kind {
  kPlain,
  kShort,    // plain, where rows see few columns: large tiles would be partly empty
  kGeneral,  // softcap, ALiBi, dropout or a scale that is not positive
};

struct Tiles {
  int head_dim;  // smaller heads are padded with zeros as they are loaded
  Kind kind;
  ForwardTile forward;
  BackwardTile backward;
};

// A consumer thread has up to 240 registers in a work-group of two consumer warp groups, and 160 in one of three.
// Forward it holds head_dim / 2 of output and 3 / 4 keys of scores and weights. Backward it holds up to 128 of dk and
// dv, and one per query. The general variant needs room beside these. Stages fill what is left of shared memory.
// clang-format off
inline constexpr Tiles kTiles[] = {
    // head  kind             groups keys stages narrow   keys queries stages early
    {   64,  Kind::kPlain,    {3,     128, 4,     1},     {128, 128,    3,     false}},
    {   64,  Kind::kGeneral,  {2,     128, 4,     0},     {128,  64,    4,     false}},
    {  128,  Kind::kPlain,    {2,     176, 2,     2},     {128,  80,    3,     true}},
    {  128,  Kind::kShort,    {2,     128, 2,     1},     {128,  64,    4,     true}},
    {  128,  Kind::kGeneral,  {2,     128, 3,     0},     {128,  64,    4,     false}},
    {  256,  Kind::kPlain,    {2,      80, 2,     0},     { 64,  48,    3,     false}},
    {  256,  Kind::kGeneral,  {2,      64, 2,     0},     { 64,  48,    3,     false}},
};
// clang-format on

// The short row is the faster where a query sees at most so many keys.
constexpr int kFewKeysForward = 768, kFewKeysBackward = 3072;

// The row of the table for a head size of at most kMaxHeadDim. The plain row stands in for a short one.
constexpr int tiles_index(int64_t head_dim, Kind kind) {
  int plain = 0;
  while (kTiles[plain].head_dim < head_dim) ++plain;
  int index = plain;
  while (kTiles[index].kind < kind) ++index;
  return kTiles[index].kind == kind ? index : plain;
}

}  // namespace ra::hopper
