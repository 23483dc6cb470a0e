// The variant that this translation unit compiles. The build defines the three macros.
#pragma once

#include "../tiles.h"

namespace ra::hopper {

constexpr bool kFloat16 = RA_VARIANT_DTYPE == RA_FLOAT16;
constexpr int kHeadDim = RA_VARIANT_HEAD_DIM;
constexpr bool kGeneral = RA_VARIANT_GENERAL;
constexpr ForwardTile kForward = kTiles[tiles_index(kHeadDim, kGeneral)].forward;
constexpr BackwardTile kBackward = kTiles[tiles_index(kHeadDim, kGeneral)].backward;

using Element = uint16_t;  // the bits of a bf16 or an fp16
using Pair = uint32_t;     // two of them

}  // namespace ra::hopper

// Registers have no addresses: every loop over an array of them must be unrolled.
#define RA_UNROLL _Pragma("unroll")
#define RA_NO_UNROLL _Pragma("unroll 1")
