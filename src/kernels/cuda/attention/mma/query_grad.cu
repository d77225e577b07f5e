// The first backward pass with `mma.sync`, unless the kernels for Hopper take it.
#include "kernels/cuda/attention/hopper/attention.h"
#include "kernels/cuda/attention/mma/products.h"
#include "kernels/cuda/attention/query_grad_kernel.h"

namespace blocksparse::cuda {

void run_query_pass(const AttentionGrad& grad, QueryNotes notes, const Stream& stream) {
  if (!hopper::try_query_pass(grad, notes, stream))
    launch_query_pass<false, WarpProducts>(grad, notes, stream);
}

}  // namespace blocksparse::cuda
