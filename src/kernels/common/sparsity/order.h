// An order in which the fused op visits the tokens, so that a pattern fills its blocks.
#pragma once

#include "kernels/common/sparsity/layout.h"

namespace blocksparse {

// The layout's positions are then slots, each for one token or spare. A token's number is its row
// in the tensors, and the position that ALiBi, relative_bias and dropout go by. Each token has one
// slot. A slot counts as spare if its token lies past the tensor's rows.
struct Order {
  const uint32_t* tokens;  // [slots], in whole blocks; null for the plain order
  int count;               // of tokens: the length of the plain layout

  BS_INLINE bool is_given() const { return tokens; }
};

}  // namespace blocksparse
