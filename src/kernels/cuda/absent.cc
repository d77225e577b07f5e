// Stands in for the CUDA kernels in a build without them.
#include "kernels/common/core/error.h"
#include "kernels/cuda/run.h"

namespace blocksparse::cuda {

void run(const Call&, const Stream&) { fail(ErrorCode::kUnsupported, obstacle()); }
void set_device(int) {}

std::string obstacle(std::optional<int>) {
  return "blocksparse was built without CUDA. Reinstall it with nvcc 12 or 13 on the PATH and "
         "BLOCKSPARSE_CUDA=1";
}

}  // namespace blocksparse::cuda
