// The three matmuls and the softmaxes on the CPU. Each checks the table that it reads.
#pragma once

#include "kernels/common/chain.h"
#include "kernels/cpu/runtime/executor.h"
#include "kernels/cpu/runtime/instruction_set.h"

namespace blocksparse::cpu {

void run(const SampledProduct& op, const InstructionSet& set, Executor& executor);
void run(const SparseProduct& op, const InstructionSet& set, Executor& executor);
void run(const Softmax& op, const InstructionSet& set, Executor& executor);
void run(const SoftmaxGrad& op, const InstructionSet& set, Executor& executor);

}  // namespace blocksparse::cpu
