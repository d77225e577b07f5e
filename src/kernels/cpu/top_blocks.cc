#include "kernels/common/error.h"
#include "kernels/cpu/attention.h"

namespace blocksparse::cpu {

void run(const TopBlocks&, const InstructionSet&, Executor&) {
  fail(ErrorCode::kUnsupported, "top_blocks has no CPU kernel yet");
}

}  // namespace blocksparse::cpu
