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

// Forward. A tile's queries and outputs fill half of L2; a panel's scores for a block of keys stay in L1.
constexpr int kQueryTileFloats = kL2Floats / 4;
constexpr int kMaxQueryTile = 768;
constexpr int kKeyBlock = 96, kKeyBlockOfTiles = 128;  // the second with a tile mask

// Backward. A tile's keys (twice), values and both gradients fill five eighths of L2.
constexpr int kKeyTileFloats = kL2Floats / 8;
constexpr int kMaxKeyTile = 384;
constexpr int kQueryBlock = 48, kQueryBlockOfTiles = 64;
constexpr int kKeysPerQueryGradient = 128;  // one panel of their columns fills at most half of L1

// Up to this many rows (queries times the heads of a group), a panel would be mostly empty.
constexpr int kFewRows = kLanes == 16 ? 16 : 8;
constexpr int kFewRowsKeyBlock = 32;

// Tiles shrink, and then the keys are split, until each thread has this many tasks to even out the load with.
constexpr int kTasksPerThread = 4;
constexpr int kMinKeysPerSplit = 512;
constexpr int kRowsPerTask = 512;  // in the passes that only stream through memory

}  // namespace ra::cpu
