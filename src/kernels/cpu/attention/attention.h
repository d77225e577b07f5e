// The fused op on the CPU. Each checks the part of the table that it reads.
#pragma once

#include "kernels/common/attention/merge.h"
#include "kernels/common/sparsity/top_blocks.h"
#include "kernels/cpu/runtime/executor.h"
#include "kernels/cpu/runtime/instruction_set.h"

namespace blocksparse::cpu {

void run(const Attention& op, const InstructionSet& set, Executor& executor);
void run(const AttentionGrad& op, const InstructionSet& set, Executor& executor);
void run(const BiasGrad& op, const InstructionSet& set, Executor& executor);
void run(const Merge& op, const InstructionSet& set, Executor& executor);
void run(const MergeGrad& op, const InstructionSet& set, Executor& executor);
void run(const TopBlocks& op, const InstructionSet& set, Executor& executor);

}  // namespace blocksparse::cpu
