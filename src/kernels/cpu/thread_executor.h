// An executor for callers that have no thread pool to lend.
#pragma once

#include <cstdlib>
#include <memory>
#include <vector>

#include "kernels/cpu/executor.h"

namespace blocksparse::cpu {

// Starts its threads anew for each run, so that nothing outlives a call or is lost in a fork.
class ThreadExecutor : public Executor {
 public:
  explicit ThreadExecutor(int threads) : threads_(threads) {}

  int threads() const override { return threads_; }
  void run(int workers, const std::function<void(int)>& body) override;
  void* allocate(int64_t bytes) override;

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  int threads_;
  std::vector<std::unique_ptr<void, Free>> allocations_;
};

}  // namespace blocksparse::cpu
