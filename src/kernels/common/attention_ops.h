// The fused op and its gradient, and the way from a call to their kernels' parameters.
#pragma once

#include "kernels/common/attention.h"
#include "kernels/common/op.h"

namespace blocksparse {

std::vector<Op> attention_ops();

// Each takes a call that has passed `infer_outputs` and has memory for its outputs.
Attention attention_of(const Call& call);
AttentionGrad attention_grad_of(const Call& call);

}  // namespace blocksparse
