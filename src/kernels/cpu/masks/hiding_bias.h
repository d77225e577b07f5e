// Finds the stretches of a dense bias that hide their keys.
#pragma once

#include <cstring>

#include "kernels/common/attention/biases.h"

namespace blocksparse::cpu {

// Whether `count` elements are all -inf. Eight bytes at a time, since a hidden block is read whole.
inline bool is_all_hiding(Elements bias, int count) {
  const uint64_t hiding = hiding_bits(bias.dtype) * (uint64_t{1} << 32 | 1);
  const char* bytes = static_cast<const char*>(bias.data);
  const int length = count * size_of(bias.dtype);
  uint64_t others = 0, eight;
  int n = 0;
  for (; n + 8 <= length; n += 8) {
    std::memcpy(&eight, bytes + n, 8);
    others |= eight ^ hiding;
  }
  return others == 0 && (n == length || std::memcmp(bytes + n, &hiding, length - n) == 0);
}

}  // namespace blocksparse::cpu
