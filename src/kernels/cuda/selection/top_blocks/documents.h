// Where each query chooses within its own document.
#pragma once

#include "kernels/cuda/selection/top_blocks/scores.h"

namespace blocksparse::cuda::top_blocks {

// Puts the blocks' ranks in the place of their scores: 0 where the query sees no key, and else by
// those that it sees.
void rank_in_documents(const TopBlocks& top, const KeyMeans& means, const Scores& scores,
                       const Stream& stream);

}  // namespace blocksparse::cuda::top_blocks
