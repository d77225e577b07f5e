// Stands in for the kernels of this folder in a build that is not for Hopper.
#include "kernels/cuda/attention/hopper/attention.h"

namespace blocksparse::cuda::hopper {

bool try_forward(const Attention&, const Stream&) { return false; }
bool try_query_grad(const AttentionGrad&, QueryNotes, const Stream&) { return false; }
bool try_key_grad(const AttentionGrad&, QueryNotes, const Stream&) { return false; }

}  // namespace blocksparse::cuda::hopper
