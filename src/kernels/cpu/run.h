// The entry to the CPU kernels.
#pragma once

#include "kernels/common/ops/op.h"
#include "kernels/cpu/runtime/executor.h"
#include "kernels/cpu/runtime/instruction_set.h"

namespace blocksparse::cpu {

// `call` has passed `infer_outputs`, and has memory for its outputs.
void run(const Call& call, const InstructionSet& set, Executor& executor);

}  // namespace blocksparse::cpu
