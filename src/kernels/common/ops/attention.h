// Describes the fused ops: for a batch of samples, for packed sequences, and for keys in pages.
#pragma once

#include "kernels/common/ops/op.h"

namespace blocksparse {

std::vector<Op> attention_ops();

}  // namespace blocksparse
