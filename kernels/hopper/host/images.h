// The cubins, as part of this library. Include it in one source only.
#pragma once

#include <iterator>

#include "../tiles.h"

#define RA_EMBED(name)                                                                                               \
  asm(".pushsection .rodata\n.balign 64\nra_" #name ":\n.incbin \"" RA_CUBIN_DIR "/" #name ".cubin\"\n.popsection"); \
  extern "C" __attribute__((visibility("hidden"))) const char ra_##name[];
#define RA_LIST(name) ra_##name,
// In the order of kTiles.
#define RA_VARIANTS(each, dtype)                                                                  \
  each(dtype##_64_Plain) each(dtype##_64_General) each(dtype##_128_Plain) each(dtype##_128_Short) \
      each(dtype##_128_General) each(dtype##_256_Plain) each(dtype##_256_General)

RA_VARIANTS(RA_EMBED, bfloat16)
RA_VARIANTS(RA_EMBED, float16)

namespace ra::hopper {

inline const void* image(int64_t dtype, int tiles) {
  static constexpr const char* kBfloat16[] = {RA_VARIANTS(RA_LIST, bfloat16)};
  static constexpr const char* kFloat16[] = {RA_VARIANTS(RA_LIST, float16)};
  static_assert(std::size(kBfloat16) == std::size(kTiles));
  return (dtype == RA_FLOAT16 ? kFloat16 : kBfloat16)[tiles];
}

}  // namespace ra::hopper
