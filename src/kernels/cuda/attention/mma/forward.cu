// The forward kernel with `mma.sync`, unless the kernels for Hopper take it.
#include "kernels/cuda/attention/forward_kernel.h"
#include "kernels/cuda/attention/hopper/attention.h"
#include "kernels/cuda/attention/mma/products.h"

namespace blocksparse::cuda {

void run_forward(const Attention& op, const Stream& stream) {
  if (!hopper::try_forward(op, stream)) launch_forward<false, WarpProducts>(op, stream);
}

}  // namespace blocksparse::cuda
