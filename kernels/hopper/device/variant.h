// The variant that this translation unit compiles. The build defines the four macros.
#pragma once

#include "../tiles.h"

namespace ra::hopper {

constexpr bool kFloat16 = RA_VARIANT_DTYPE == RA_FLOAT16;
constexpr int kHeadDim = RA_VARIANT_HEAD_DIM, kValueDim = RA_VARIANT_VALUE_DIM;
constexpr Kind kKind = Kind::RA_VARIANT_KIND;
constexpr bool kGeneral = is_general(kKind), kMasked = is_masked(kKind);
constexpr ForwardTile kForward = kTiles[tiles_index(kHeadDim, kValueDim, kKind)].forward;
constexpr BackwardTile kBackward = kTiles[tiles_index(kHeadDim, kValueDim, kKind)].backward;

using Element = uint16_t;  // the bits of a bf16 or an fp16
using Pair = uint32_t;     // two of them

template <class Value, int kCount>
using Vector = Value __attribute__((ext_vector_type(kCount)));
using Floats2 = Vector<float, 2>;
using Floats4 = Vector<float, 4>;
using Floats8 = Vector<float, kVectorElements>;
using Elements8 = Vector<Element, kVectorElements>;

}  // namespace ra::hopper

// Registers have no addresses: every loop over an array of them must be unrolled.
#define RA_UNROLL _Pragma("unroll")
#define RA_NO_UNROLL _Pragma("unroll 1")
#define RA_LAMBDA __attribute__((always_inline))
