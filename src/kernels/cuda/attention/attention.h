// The fused op in CUDA. It skips a table entry that is out of range, and bad offsets, bounds,
// lengths and pages give NaN.
#pragma once

#include "kernels/common/attention/attention.h"
#include "kernels/common/attention/merge.h"
#include "kernels/cuda/run.h"

namespace blocksparse {
struct TopBlocks;
}

namespace blocksparse::cuda {

class Bands;

void run(const Attention& op, const Stream& stream);
void run(const AttentionGrad& op, const Stream& stream);
void run(const BiasGrad& op, const Stream& stream);
void run(const Merge& op, const Stream& stream);
void run(const MergeGrad& op, const Stream& stream);
void run(const TopBlocks& op, const Stream& stream);

// What the first backward kernel leaves for the second, at each query's workspace_index.
struct QueryNotes {
  QueryStatistics* statistics;
  float* corrections;  // of the weights; 1 unless the lse is coarse
};

// Each of these takes a reordered call only once it is in slots, and a selection with its tables.
void run_forward(const Attention& op, const Stream& stream);
void run_query_grad(const AttentionGrad& op, QueryNotes notes, const Stream& stream);
void run_key_grad(const AttentionGrad& op, QueryNotes notes, const Stream& stream);
// These two add up the terms of all bands.
void run_relative_grads(const AttentionGrad& op, Bands& rows, const Stream& stream);
void run_bias_grad(const BiasGrad& op, Bands& rows, const Stream& stream);

}  // namespace blocksparse::cuda
