// The entry to the CPU kernels.
#pragma once

#include "kernels/common/op.h"
#include "kernels/cpu/executor.h"
#include "kernels/cpu/instruction_set.h"

namespace blocksparse::cpu {

// `call` has passed `infer_outputs`, and has memory for its outputs.
void run(const Call& call, const InstructionSet& set, Executor& executor);

}  // namespace blocksparse::cpu
