// The first backward kernel with `mma.sync`, unless the kernels for Hopper take it.
#include "kernels/cuda/attention/hopper/attention.h"
#include "kernels/cuda/attention/mma/products.h"
#include "kernels/cuda/attention/query_grad_kernel.h"

namespace blocksparse::cuda {

void run_query_grad(const AttentionGrad& grad, QueryNotes notes, const Stream& stream) {
  if (!hopper::try_query_grad(grad, notes, stream))
    launch_query_grad<false, WarpProducts>(grad, notes, stream);
}

}  // namespace blocksparse::cuda
