// The one table of tile sizes, and the hardware limits behind it.
#pragma once

#include "../common/basics.h"

namespace ra::hopper {

constexpr int kWarpSize = 32;
constexpr int kGroupWarps = 4;  // a warp group issues matrix products together
constexpr int kGroupThreads = kGroupWarps * kWarpSize;
constexpr int kGroupRows = 64;     // every matrix product has this many rows
constexpr int kPanelColumns = 64;  // a swizzled row of shared memory is 128 bytes
constexpr int kVectorBytes = 16;   // the widest access, and the copy engine's alignment
constexpr int kElementBytes = 2;
constexpr int kVectorElements = kVectorBytes / kElementBytes;
constexpr int kSharedBytes = 227 * 1024;
constexpr int kMaxHeadDim = 256;
constexpr int kPassThreads = 256;  // in the small kernels before and after the two large ones
constexpr int kFinishPadding = 8;  // elements after each row of dq in shared memory, which spread it over the banks

// A work-group is one loading warp group and `groups` computing ones, each with 64 rows.
struct ForwardTile {
  int groups, keys, stages;

  constexpr int rows() const { return groups * kGroupRows; }
  constexpr int threads() const { return (groups + 1) * kGroupThreads; }
};

// Two computing warp groups take 64 keys each, or the same 64 keys and half of the columns each.
struct BackwardTile {
  static constexpr int kGroups = 2;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  int keys, queries, stages;
  // The groups take turns at the arithmetic of a step. Where that is short, a turn includes the products before it.
  bool turn_starts_early;
};

struct Tiles {
  int head_dim;  // smaller heads are padded with zeros as they are loaded
  bool general;  // softcap, ALiBi, dropout or a scale that is not positive
  ForwardTile forward;
  BackwardTile backward;
};

// A computing thread has up to 240 registers in a work-group of two computing groups, and 160 in one of three. Forward
// it holds head_dim / 2 of output and 3 / 4 keys of scores and weights. Backward it holds up to 128 of dk and dv, and
// one per query. The general variant needs room beside these. Stages fill what is left of shared memory.
// clang-format off
constexpr Tiles kTiles[] = {
    // head  general  groups keys stages   keys queries stages early
    {   64,  false,  {3,     128, 4},     {128, 128,    3,     false}},
    {   64,  true,   {2,     128, 4},     {128,  64,    4,     false}},
    {  128,  false,  {2,     176, 2},     {128,  80,    3,     true}},
    {  128,  true,   {2,     128, 3},     {128,  64,    4,     false}},
    {  256,  false,  {2,      80, 2},     { 64,  48,    3,     false}},
    {  256,  true,   {2,      64, 2},     { 64,  48,    3,     false}},
};
// clang-format on

// The row of the table for a head size of at most kMaxHeadDim.
constexpr int tiles_index(int64_t head_dim, bool general) {
  int index = 0;
  while (kTiles[index].head_dim < head_dim || kTiles[index].general != general) ++index;
  return index;
}

}  // namespace ra::hopper
