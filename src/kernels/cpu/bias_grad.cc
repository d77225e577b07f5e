#include "kernels/common/error.h"
#include "kernels/cpu/attention.h"

namespace blocksparse::cpu {

void run(const BiasGrad&, const InstructionSet&, Executor&) {
  fail(ErrorCode::kUnsupported, "bias has no gradient yet");
}

}  // namespace blocksparse::cpu
