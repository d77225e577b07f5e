// Parameters of the three matmuls and the softmaxes, the same on every device.
#pragma once

#include "kernels/common/core/dense.h"
#include "kernels/common/sparsity/mask.h"

namespace blocksparse {

// nt: packed = queries keysᵀ on the live blocks.
struct SampledProduct {
  Layout layout;
  int64_t batch;
  Dense queries, keys;
  Elements packed;
};

// nn: output = packed input. tn, which is `transposed`: output = packedᵀ input.
struct SparseProduct {
  Layout layout;
  int64_t batch;
  bool transposed;
  Elements packed;
  Dense input, output;

  // One line for each block of the output.
  BS_INLINE LineTable lines(int64_t head) const {
    return transposed ? layout.columns(head) : layout.rows(head);
  }
};

// y = softmax(scale x) over the visible keys of each query. y may be x's memory.
struct Softmax {
  Layout layout;
  int64_t batch;
  const float* scale;
  Masks masks;
  Elements x, y;
};

// dx = scale y (dy - sum(y dy)), where dy is not read under a weight of 0. dx may be dy's memory.
struct SoftmaxGrad {
  Layout layout;
  int64_t batch;
  const float* scale;
  Elements dy, y, dx;
};

}  // namespace blocksparse
