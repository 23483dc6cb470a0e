// The counter-based dropout generator. ringattn_nn/backends/dropout.py computes the same bits.
// `Word` is uint32_t or a vector of it.
#pragma once

#include "basics.h"

namespace ra::dropout {

// MurmurHash3's finaliser: a bijection in which every input bit flips every output bit half of the time.
template <class Word>
RA_INLINE Word mix(Word word) {
  word = (word ^ (word >> 16)) * 0x85ebca6bu;
  word = (word ^ (word >> 13)) * 0xc2b2ae35u;
  return word ^ (word >> 16);
}

RA_INLINE uint32_t head_stream(int64_t seed, uint32_t batch, uint32_t global_head) {
  return mix(mix(mix(uint32_t(seed) ^ batch) + global_head) ^ uint32_t(uint64_t(seed) >> 32));
}

template <class Word>
RA_INLINE Word query_stream(uint32_t of_head, Word query_position) {
  return mix(mix(query_position) + of_head);
}

// A weight is kept when its draw is at least threshold().
template <class QueryWord, class KeyWord>
RA_INLINE auto draw(QueryWord of_query, KeyWord key_position) {
  return mix(of_query + key_position * 0x9e3779b9u);
}

// Host only: not every device has fp64.
inline uint32_t threshold(double probability) { return uint32_t(probability * 4294967296.0); }

}  // namespace ra::dropout
