// Hands a call to the overload of a device's kernel that takes its parameters.
#pragma once

#include "kernels/common/ops/attention_arguments.h"
#include "kernels/common/ops/chain.h"
#include "kernels/common/ops/merge.h"

namespace blocksparse {

template <class Kernel>
void with_parameters(const Call& call, Kernel kernel) {
  switch (call.op->kind) {
    case OpKind::kNT:
      return kernel(sampled_product_of(call));
    case OpKind::kNN:
    case OpKind::kTN:
      return kernel(sparse_product_of(call));
    case OpKind::kSoftmax:
      return kernel(softmax_of(call));
    case OpKind::kSoftmaxGrad:
      return kernel(softmax_grad_of(call));
    case OpKind::kAttention:
      return kernel(attention_of(call));
    case OpKind::kAttentionGrad:
      return kernel(attention_grad_of(call));
    case OpKind::kBiasGrad:
      return kernel(bias_grad_of(call));
    case OpKind::kTopBlocks:
      return kernel(top_blocks_of(call));
    case OpKind::kMerge:
      return kernel(merge_of(call));
    case OpKind::kMergeGrad:
      return kernel(merge_grad_of(call));
  }
}

}  // namespace blocksparse
