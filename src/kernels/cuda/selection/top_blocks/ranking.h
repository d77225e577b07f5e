// From the scores of some rows to their ids.
#pragma once

#include "kernels/cuda/selection/top_blocks/scores.h"

namespace blocksparse::cuda::top_blocks {

void choose_blocks(const TopBlocks& top, const KeyMeans& means, const Scores& scores,
                   const Stream& stream);

}  // namespace blocksparse::cuda::top_blocks
