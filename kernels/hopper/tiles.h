// The one table of tile sizes, and the hardware limits behind it.
#pragma once

#include "../common/tile_mask.h"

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

constexpr int kClusterSize = 2;  // work-groups that share their loads of keys and values, where that pays

// A work-group is one producer warp group and `groups` consumers, each with 64 rows.
struct ForwardTile {
  int groups, keys, stages;
  int narrow_starts;  // an item's first tile may instead have kNarrowKeys, or up to this many times as many

  constexpr int rows() const { return groups * kGroupRows; }
  constexpr int threads() const { return (groups + 1) * kGroupThreads; }
};

// Two consumer warp groups take half of the keys each or, for head sizes above 128, dk and dv.
struct BackwardTile {
  static constexpr int kGroups = 2, kWarps = kGroups * kGroupWarps;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  int keys, queries, stages, dout_stages;
  int staged_queries;  // of each tile of dq, how many are added to memory through shared memory and TMA
  bool long_turns;     // a group's turn at a step's arithmetic also covers the start of the mma that follow it

  constexpr bool wide() const { return keys / kGroups < kGroupRows; }
};

enum class Kind {
  kPlain,
  kShort,    // plain, for few rows or few columns: large tiles would be partly empty
  kGeneral,  // softcap, ALiBi, dropout or a scale that is not positive
  // Under a tile mask, whose tiles these must divide. They have the head sizes of the plain and the general rows, with
  // which they share a backward pass's dq.
  kMasked,
  kMaskedGeneral,
};

constexpr bool is_general(Kind kind) { return kind == Kind::kGeneral || kind == Kind::kMaskedGeneral; }
constexpr bool is_masked(Kind kind) { return kind == Kind::kMasked || kind == Kind::kMaskedGeneral; }

struct Tiles {
  int head_dim, value_dim;  // smaller heads are padded with zeros as they are loaded
  Kind kind;
  ForwardTile forward;
  BackwardTile backward;
};

// A consumer thread has up to 240 registers in a work-group of two consumer warp groups, and 160 in one of three.
// Forward it holds value_dim / 2 of output and 3 / 4 keys of scores and weights. Backward it holds up to 160 of dk and
// dv, and keys x queries / 128 of scores and their gradients: 208 at most, which is all that accumulators can have. The
// general variant needs room beside these. Most stages fill what is left of shared memory. CMakeLists.txt reads the
// first three columns, and builds each row.
// clang-format off
inline constexpr Tiles kTiles[] = {
    // head value kind           groups keys stages narrow   keys queries stages dout staged long
    {   64,  64, Kind::kPlain,   {3,    128, 4,     1},      {128, 128,   2,     2,   0,     false}},
    {   64,  64, Kind::kGeneral, {2,    128, 4,     0},      {128,  64,   4,     4,   0,     false}},
    {   80,  80, Kind::kPlain,   {3,    112, 3,     0},      {128,  96,   2,     2,   0,     true}},
    {   96,  96, Kind::kPlain,   {3,    112, 3,     0},      {128,  96,   2,     2,   0,     false}},
    {  128, 128, Kind::kPlain,   {3,     80, 4,     0},      {128,  80,   3,     3,   0,     true}},
    {  128, 128, Kind::kShort,   {2,    128, 2,     1},      {128,  64,   4,     4,   0,     false}},
    {  128, 128, Kind::kGeneral, {2,    128, 3,     0},      {128,  64,   4,     4,   0,     false}},
    {  192, 128, Kind::kPlain,   {2,    128, 2,     1},      { 96,  64,   2,     2,   64,    false}},
    {  192, 192, Kind::kPlain,   {2,    112, 2,     0},      { 96,  64,   2,     1,   64,    false}},
    {  256, 256, Kind::kPlain,   {2,     80, 2,     0},      { 80,  64,   2,     1,   24,    false}},
    {  256, 256, Kind::kGeneral, {2,     64, 2,     0},      { 64,  64,   2,     1,   40,    false}},

    {   64,  64, Kind::kMasked,        {2, 128, 4,  0},      {128, 128,   3,     3,   0,     false}},
    {   64,  64, Kind::kMaskedGeneral, {2, 128, 4,  0},      {128,  64,   4,     4,   0,     false}},
    {   80,  80, Kind::kMasked,        {2, 128, 3,  0},      {128,  64,   3,     3,   0,     false}},
    {   96,  96, Kind::kMasked,        {2, 128, 3,  0},      {128,  64,   3,     3,   0,     false}},
    {  128, 128, Kind::kMasked,        {2, 128, 2,  0},      {128,  64,   3,     3,   0,     false}},
    {  128, 128, Kind::kMaskedGeneral, {2, 128, 3,  0},      {128,  64,   3,     3,   0,     false}},
    {  192, 128, Kind::kMasked,        {2, 128, 2,  0},      { 64,  64,   3,     2,   64,    false}},
    {  192, 192, Kind::kMasked,        {2,  64, 3,  0},      { 64,  64,   2,     2,   64,    false}},
    {  256, 256, Kind::kMasked,        {2,  64, 2,  0},      { 64,  64,   2,     1,   40,    false}},
    {  256, 256, Kind::kMaskedGeneral, {2,  64, 2,  0},      { 64,  64,   2,     1,   32,    false}},
};
// clang-format on

// The short row is the faster where a query sees at most so many keys, or a KV head has at most so many rows.
constexpr int kFewKeysForward = 768, kFewKeysBackward = 1280, kFewRowsForward = 512;

// The first row that fits head sizes of at most kMaxHeadDim. A plain row stands in for a short one.
constexpr int tiles_index(int64_t head_dim, int64_t value_dim, Kind kind) {
  const Kind sought = kind == Kind::kShort ? Kind::kPlain : kind;
  int index = 0;
  while (kTiles[index].head_dim < head_dim || kTiles[index].value_dim < value_dim || kTiles[index].kind != sought)
    ++index;
  return kind == Kind::kShort && kTiles[index + 1].kind == kind ? index + 1 : index;
}

// In the small kernels, neighbouring lanes of one warp share a row.
constexpr int lanes_per_row(int columns) { return (columns <= 64 ? 64 : columns <= 128 ? 128 : 256) / kVectorElements; }

}  // namespace ra::hopper
