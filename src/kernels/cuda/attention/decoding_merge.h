// The results of decoding whose keys are split over thread blocks.
#pragma once

#include "kernels/common/attention/attention.h"
#include "kernels/cuda/run.h"

namespace blocksparse::cuda {

// The same call, with a float32 `out` and an `lse` for each split, stacked along the batch.
Attention with_stacked_results(Attention op, int splits, const Stream& stream);
// Joins those into the results of `op`.
void merge_splits(const Attention& stacked, int splits, const Attention& op, const Stream& stream);

}  // namespace blocksparse::cuda
