// Every size of the CPU kernels. The build sets RA_CPU_LANES: 16 for AVX-512, 8 for AVX2, 4 for the portable build.
#pragma once

namespace ra::cpu {

constexpr int kLanes = RA_CPU_LANES;
constexpr int kMaxHeadDim = 256;
constexpr int kCacheLine = 64, kLineFloats = kCacheLine / sizeof(float);

// A panel is the tokens that lie along the vector lanes of one product: queries forward, keys backward.
constexpr int kPanelVectors = 2;
constexpr int kPanel = kPanelVectors * kLanes;

// A product keeps kProductRows x kPanelVectors sums in registers: 24 of AVX-512's 32, and 12 of the others' 16.
constexpr int kProductRows = kLanes == 16 ? 12 : 6;

// Packed rows have one stride for all head sizes, so that offsets are constants. It is an odd number of cache lines,
// which spreads a column over all sets of the cache.
constexpr int kRowStride = kMaxHeadDim + kLineFloats;

// Processors with AVX-512 have 1 MiB of L2 cache or more, and the others often half of that.
constexpr int kL2Floats = (kLanes == 16 ? 256 : 128) * 1024;

// A task holds a tile of tokens, and takes the others block by block.
struct Blocks {
  int query_tile_floats, most_tile_queries, keys;  // forward
  int key_tile_floats, most_tile_keys, queries;    // backward
  int keys_per_query_gradient;
};

// Forward, a tile's queries and outputs fill half of L2, and a panel's scores for a block of keys stay in L1.
// Backward, a tile's keys (twice), values and both gradients fill five eighths of L2, and one panel of the columns of
// the keys for dq at most half of L1.
constexpr Blocks kVectorBlocks = {kL2Floats / 4, 768, 96, kL2Floats / 8, 384, 48, 128};
// AMX comes with 2 MiB of L2, and is so fast that packing and adding to the sums would show in smaller blocks.
constexpr Blocks kAmxBlocks = {2 * kL2Floats / 4, 1024, 128, 2 * kL2Floats / 8, 512, 128, 512};

// Up to this many rows (queries times the heads of a group), a panel would be mostly empty.
constexpr int kFewRows = kLanes == 16 ? 16 : 8;
constexpr int kFewRowsKeyBlock = 32;

// Tiles shrink, and then the keys are split, until each thread has this many tasks to even out the load with.
constexpr int kTasksPerThread = 4;
constexpr int kMinKeysPerSplit = 512;
constexpr int kRowsPerTask = 512;  // in the passes that only stream through memory

}  // namespace ra::cpu
