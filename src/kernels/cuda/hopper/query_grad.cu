// The first backward pass with `wgmma`.
#include "kernels/cuda/hopper/attention.h"
#include "kernels/cuda/hopper/choice.h"
#include "kernels/cuda/hopper/products.h"
#include "kernels/cuda/query_grad_kernel.h"

namespace blocksparse::cuda::hopper {

bool try_query_pass(const AttentionGrad& grad, QueryNotes notes, const Stream& stream) {
  const Attention& op = grad.forward;
  return run_if_suited(op, op.row_groups, {op.q, op.k, op.v, op.out, grad.d_out, grad.dq},
                       [&] { launch_query_pass<true, Products>(grad, notes, stream); });
}

}  // namespace blocksparse::cuda::hopper
