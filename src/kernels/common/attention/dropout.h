// Which weights dropout keeps: a hash of the seed, the sample, the head and the two positions.
//
// `Word` is uint32_t or a vector of them.
#pragma once

#include "kernels/common/core/types.h"

namespace blocksparse {

// The finalisers of SplitMix64 and MurmurHash3. Both are bijections.
BS_INLINE uint64_t mix_64(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

template <class Word>
BS_INLINE Word most_of_mix_32(Word x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  return (x ^ x >> 13) * 0xc2b2ae35u;
}

template <class Word>
BS_INLINE Word mix_32(Word x) {
  x = most_of_mix_32(x);
  return x ^ x >> 16;
}

// For one head of one sample.
struct Dropout {
  uint32_t threshold = 0;  // 0 keeps all
  float kept_factor = 1;
  uint32_t query_salt = 0, key_salt = 0;

  static BS_INLINE Dropout of(float rate, uint64_t seed, uint64_t second_seed, int64_t sample,
                              int64_t head) {
    constexpr uint64_t kStep = 0x9e3779b97f4a7c15;
    uint64_t state = mix_64(mix_64(seed + kStep) + second_seed + kStep);
    state = mix_64(mix_64(state + sample + kStep) + head + kStep);
    return {static_cast<uint32_t>(rate * 0x1p32f), 1 / (1 - rate), static_cast<uint32_t>(state),
            static_cast<uint32_t>(state >> 32)};
  }

  BS_INLINE bool is_on() const { return threshold != 0; }

  // A position's hash serves its whole row or column.
  template <class Word>
  BS_INLINE Word of_query(Word i) const {
    return mix_32(i ^ query_salt);
  }
  template <class Word>
  BS_INLINE Word of_key(Word j) const {
    return mix_32(j ^ key_salt);
  }

  // mix_32(hashes) >= threshold, for the sum of a query's and a key's. The last step of mix_32
  // changes only the low half, which decides only where the high half equals the threshold's.
  template <class Word>
  BS_INLINE auto keeps(Word hashes) const {
    return (most_of_mix_32(hashes) ^ threshold >> 16) >= threshold;
  }
};

}  // namespace blocksparse
