// Checks the learned biases of a call.
#pragma once

#include "kernels/common/attention/attention.h"
#include "kernels/common/ops/op.h"

namespace blocksparse {

Biases biases_of(const Call& call, const Attention& op);
DenseBias mask_of(const Call& call, const Attention& op);

// The dense bias, or its gradient.
DenseBias dense_bias_in(const Tensor& tensor);

}  // namespace blocksparse
