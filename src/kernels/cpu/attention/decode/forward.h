// The fused forward kernel for a few queries a sequence, which reads the cache once and in place.
#pragma once

#include "kernels/common/attention/attention.h"
#include "kernels/cpu/runtime/executor.h"
#include "kernels/cpu/runtime/instruction_set.h"
#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {

// Whether `decode` is the faster way, whatever the tables say. `op` need not have been checked.
bool is_decoding(const Attention& op);
// Whether it is for a chunk, whose queries must see mostly the same keys. `op` has its tables.
bool decodes_chunk(const Attention& op);

// Its bits depend neither on the threads nor on the strides.
void decode(const Attention& op, const InstructionSet& set, Executor& executor);

}  // namespace blocksparse::cpu
