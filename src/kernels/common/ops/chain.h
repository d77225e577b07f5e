// The ops of the three-op chain, and the way from a call to its kernel's parameters.
#pragma once

#include "kernels/common/chain.h"
#include "kernels/common/ops/op.h"

namespace blocksparse {

std::vector<Op> chain_ops();

// Each takes a call that has passed `infer_outputs` and has memory for its outputs.
SampledProduct sampled_product_of(const Call& call);
SparseProduct sparse_product_of(const Call& call);
Softmax softmax_of(const Call& call);
SoftmaxGrad softmax_grad_of(const Call& call);

}  // namespace blocksparse
