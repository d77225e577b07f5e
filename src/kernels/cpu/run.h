// The entry to the CPU kernels.
#pragma once

#include "kernels/common/op.h"
#include "kernels/cpu/executor.h"
#include "kernels/cpu/instruction_set.h"

namespace blocksparse::cpu {

// `call` has passed `infer_outputs`, and has memory for its outputs.
void run(const Call& call, const InstructionSet& set, Executor& executor);

// As `run`, for the fused op or its gradient under a further pass of a reordered layout. It joins
// its results with those in the outputs, as Outputs::kOfEarlierPasses says. The gradient must be
// given the joined `out` and `lse`. It is wrong unless there are more than kMostDecodedQueries and
// no lse is coarse, since each pass would else make its own weights sum to 1.
void add_pass(const Call& call, const InstructionSet& set, Executor& executor);
// False where another device stands in for the CPU.
bool can_add_passes();

}  // namespace blocksparse::cpu
