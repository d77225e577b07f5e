#include "kernels/cpu/thread_executor.h"

#include <system_error>
#include <thread>

#include "kernels/common/error.h"

namespace blocksparse::cpu {

void ThreadExecutor::run(int workers, const std::function<void(int)>& body) {
  std::vector<std::thread> threads;
  threads.reserve(workers);
  for (int worker = 1; worker < workers; ++worker) {
    try {
      threads.emplace_back(std::cref(body), worker);
    } catch (const std::system_error&) {
      body(worker);  // the process may start no more threads
    }
  }
  body(0);
  for (std::thread& thread : threads) thread.join();
}

void* ThreadExecutor::allocate(int64_t bytes) {
  void* memory = allocations_.emplace_back(std::aligned_alloc(64, round_up(bytes + 1, 64))).get();
  if (!memory) fail(ErrorCode::kOutOfMemory, "out of memory for ", bytes, " bytes of scratch");
  return memory;
}

}  // namespace blocksparse::cpu
