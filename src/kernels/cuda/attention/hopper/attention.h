// The passes of the fused op with `wgmma`. They take what those of cuda/attention/attention.h take.
#pragma once

#include "kernels/cuda/attention/attention.h"

namespace blocksparse::cuda::hopper {

// Each runs its pass and returns true if this chip and this build have the kernel, and the call
// suits it.
bool try_forward_pass(const Attention& op, const Stream& stream);
bool try_query_pass(const AttentionGrad& op, QueryNotes notes, const Stream& stream);
bool try_key_pass(const AttentionGrad& op, QueryNotes notes, const Stream& stream);

}  // namespace blocksparse::cuda::hopper
