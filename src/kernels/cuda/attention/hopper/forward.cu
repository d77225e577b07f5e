// The forward kernel with `wgmma`.
#include "kernels/cuda/attention/forward_kernel.h"
#include "kernels/cuda/attention/hopper/attention.h"
#include "kernels/cuda/attention/hopper/choice.h"
#include "kernels/cuda/attention/hopper/products.h"

namespace blocksparse::cuda::hopper {

bool try_forward(const Attention& op, const Stream& stream) {
  return !is_decoding(op) && run_if_suited(op, op.row_groups, {op.q, op.k, op.v, op.out},
                                           [&] { launch_forward<true, Products>(op, stream); });
}

}  // namespace blocksparse::cuda::hopper
