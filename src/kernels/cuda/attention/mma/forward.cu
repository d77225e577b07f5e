// The forward pass with `mma.sync`, unless the kernels for Hopper take it.
#include "kernels/cuda/attention/forward_kernel.h"
#include "kernels/cuda/attention/hopper/attention.h"
#include "kernels/cuda/attention/mma/products.h"

namespace blocksparse::cuda {

void run_forward_pass(const Attention& op, const Stream& stream) {
  if (!hopper::try_forward_pass(op, stream)) launch_forward_pass<false, WarpProducts>(op, stream);
}

}  // namespace blocksparse::cuda
