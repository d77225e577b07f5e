// Checks a call of a fused op, and turns it into the kernels' parameters.
#pragma once

#include "kernels/common/ops/op.h"
#include "kernels/common/sparsity/top_blocks.h"

namespace blocksparse {

std::vector<Shape> attention_shapes(const Call& call);
std::vector<Shape> attention_grad_shapes(const Call& call);
std::vector<Shape> bias_grad_shapes(const Call& call);
std::vector<Shape> top_blocks_shapes(const Call& call);

Attention attention_of(const Call& call);
AttentionGrad attention_grad_of(const Call& call);
BiasGrad bias_grad_of(const Call& call);
TopBlocks top_blocks_of(const Call& call);

}  // namespace blocksparse
