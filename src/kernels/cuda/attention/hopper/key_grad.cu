// The second backward kernel with `wgmma`.
#include "kernels/cuda/attention/hopper/attention.h"
#include "kernels/cuda/attention/hopper/choice.h"
#include "kernels/cuda/attention/hopper/products.h"
#include "kernels/cuda/attention/key_grad_kernel.h"

namespace blocksparse::cuda::hopper {

bool try_key_grad(const AttentionGrad& grad, QueryNotes notes, const Stream& stream) {
  const Attention& op = grad.forward;
  return run_if_suited(op, op.column_groups, {op.q, op.k, op.v, grad.d_out, grad.dk, grad.dv},
                       [&] { launch_key_grad<true, Products>(grad, notes, stream); });
}

}  // namespace blocksparse::cuda::hopper
