// The fused op on the CPU. Each checks the part of the table that it reads.
#pragma once

#include "kernels/common/sparsity/top_blocks.h"
#include "kernels/cpu/attention/outputs.h"
#include "kernels/cpu/runtime/executor.h"
#include "kernels/cpu/runtime/instruction_set.h"

namespace blocksparse::cpu {

void run(const Attention& op, const InstructionSet& set, Executor& executor, Outputs outputs);
// Its `d_scale` may be null.
void run(const AttentionGrad& op, const InstructionSet& set, Executor& executor, Outputs outputs,
         StatisticsSource statistics);
void run(const BiasGrad& op, const InstructionSet& set, Executor& executor);
void run(const TopBlocks& op, const InstructionSet& set, Executor& executor);

}  // namespace blocksparse::cpu
