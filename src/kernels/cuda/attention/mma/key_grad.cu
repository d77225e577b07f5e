// The second backward pass with `mma.sync`, unless the kernels for Hopper take it.
#include "kernels/cuda/attention/hopper/attention.h"
#include "kernels/cuda/attention/key_grad_kernel.h"
#include "kernels/cuda/attention/mma/products.h"

namespace blocksparse::cuda {

void run_key_pass(const AttentionGrad& grad, QueryNotes notes, const Stream& stream) {
  if (!hopper::try_key_pass(grad, notes, stream))
    launch_key_pass<false, WarpProducts>(grad, notes, stream);
}

}  // namespace blocksparse::cuda
