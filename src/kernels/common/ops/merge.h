// Describes the ops that join a result of the fused op with another one, or with a sink.
#pragma once

#include "kernels/common/attention/merge.h"
#include "kernels/common/ops/op.h"

namespace blocksparse {

std::vector<Op> merge_ops();

Merge merge_of(const Call& call);
MergeGrad merge_grad_of(const Call& call);

}  // namespace blocksparse
