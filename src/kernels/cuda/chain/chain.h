// The three matmuls and the softmaxes in CUDA. Each skips a table entry that is out of range.
#pragma once

#include "kernels/common/chain.h"
#include "kernels/cuda/run.h"

namespace blocksparse::cuda {

void run(const SampledProduct& op, const Stream& stream);
void run(const SparseProduct& op, const Stream& stream);
void run(const Softmax& op, const Stream& stream);
void run(const SoftmaxGrad& op, const Stream& stream);

}  // namespace blocksparse::cuda
