// The kernels of the fused op with `wgmma`. Their arguments are as in cuda/attention/attention.h.
#pragma once

#include "kernels/cuda/attention/attention.h"

namespace blocksparse::cuda::hopper {

// Each launches its kernel and returns true if this chip and this build have it, and the
// call suits it.
bool try_forward(const Attention& op, const Stream& stream);
bool try_query_grad(const AttentionGrad& op, QueryNotes notes, const Stream& stream);
bool try_key_grad(const AttentionGrad& op, QueryNotes notes, const Stream& stream);

}  // namespace blocksparse::cuda::hopper
