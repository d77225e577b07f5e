#include "kernels/cpu/runtime/thread_executor.h"

#include <atomic>

#include "kernels/common/core/error.h"
#include "kernels/cpu/runtime/helper_threads.h"
#include "kernels/cpu/runtime/openmp.h"

namespace blocksparse::cpu {

void ThreadExecutor::run(int workers, const std::function<void(int)>& body) {
  if (workers == 1) return body(0);
  std::atomic<int> started = 0;
  const std::function<void()> take_workers = [&] {
    for (int worker; (worker = started++) < workers;) body(worker);
  };
  if (!run_on_openmp_team(threads_, take_workers)) run_with_helpers(workers - 1, take_workers);
}

void* ThreadExecutor::allocate(int64_t bytes) {
  void* memory = allocations_.emplace_back(std::aligned_alloc(64, round_up(bytes + 1, 64))).get();
  if (!memory) fail(ErrorCode::kOutOfMemory, "out of memory for ", bytes, " bytes of scratch");
  return memory;
}

}  // namespace blocksparse::cpu
