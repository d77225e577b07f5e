// The first backward kernel with `wgmma`.
#include "kernels/cuda/attention/hopper/attention.h"
#include "kernels/cuda/attention/hopper/choice.h"
#include "kernels/cuda/attention/hopper/products.h"
#include "kernels/cuda/attention/query_grad_kernel.h"

namespace blocksparse::cuda::hopper {

bool try_query_grad(const AttentionGrad& grad, QueryNotes notes, const Stream& stream) {
  const Attention& op = grad.forward;
  return run_if_suited(op, op.row_groups, {op.q, op.k, op.v, op.out, grad.d_out, grad.dq},
                       [&] { launch_query_grad<true, Products>(grad, notes, stream); });
}

}  // namespace blocksparse::cuda::hopper
