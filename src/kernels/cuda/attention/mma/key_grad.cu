// The second backward kernel with `mma.sync`, unless the kernels for Hopper take it.
#include "kernels/cuda/attention/hopper/attention.h"
#include "kernels/cuda/attention/key_grad_kernel.h"
#include "kernels/cuda/attention/mma/products.h"

namespace blocksparse::cuda {

void run_key_grad(const AttentionGrad& grad, QueryNotes notes, const Stream& stream) {
  if (!hopper::try_key_grad(grad, notes, stream))
    launch_key_grad<false, WarpProducts>(grad, notes, stream);
}

}  // namespace blocksparse::cuda
