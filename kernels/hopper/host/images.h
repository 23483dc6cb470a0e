// The cubins, as part of this library. Include it in one source only.
#pragma once

#include <iterator>

#include "../tiles.h"

// The build writes variants.inc: the rows of kTiles in bfloat16, and then in float16.
#define RA_VARIANT(name)                                                                                             \
  asm(".pushsection .rodata\n.balign 64\nra_" #name ":\n.incbin \"" RA_CUBIN_DIR "/" #name ".cubin\"\n.popsection"); \
  extern "C" __attribute__((visibility("hidden"))) const char ra_##name[];
#include "variants.inc"
#undef RA_VARIANT

namespace ra::hopper {

inline const void* image(int64_t dtype, int tiles) {
#define RA_VARIANT(name) ra_##name,
  static constexpr const char* kImages[] = {
#include "variants.inc"
  };
#undef RA_VARIANT
  static_assert(std::size(kImages) == 2 * std::size(kTiles));
  return kImages[(dtype == RA_FLOAT16) * std::size(kTiles) + tiles];
}

}  // namespace ra::hopper
