// Finds the stretches of a dense bias that hide their keys.
#pragma once

#include "kernels/common/attention/biases.h"

namespace blocksparse::cpu {

// Whether `count` elements all do. It has no early exit, since a hidden block is read whole.
inline bool is_all_hiding(Elements bias, int count) {
  const auto judge = [&](auto word, DType dtype) {
    const auto* words = static_cast<const decltype(word)*>(bias.data);
    const auto shows = [&](int n) {
      return !is_hiding(uint32_t{words[n]} << (32 - 8 * sizeof word), dtype);
    };
    uint32_t shown = 0;
    const int whole = count & ~7;  // a multiple of the vector's length, which gets it vectorised
    for (int n = 0; n < whole; ++n) shown |= shows(n);
    for (int n = whole; n < count; ++n) shown |= shows(n);
    return shown == 0;
  };
  return bias.dtype == DType::kFloat32    ? judge(uint32_t{}, DType::kFloat32)
         : bias.dtype == DType::kBFloat16 ? judge(uint16_t{}, DType::kBFloat16)
                                          : judge(uint16_t{}, DType::kFloat16);
}

}  // namespace blocksparse::cpu
