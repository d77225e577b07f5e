// An executor for callers that have no thread pool to lend.
#pragma once

#include <cstdlib>
#include <memory>
#include <vector>

#include "kernels/cpu/runtime/executor.h"

namespace blocksparse::cpu {

// Runs on PyTorch's OpenMP team where it can: those threads spin for milliseconds after each of
// PyTorch's ops, on the cores that any others would need. Else it has lasting threads of its own.
class ThreadExecutor : public Executor {
 public:
  explicit ThreadExecutor(int threads) : threads_(threads < 1 ? 1 : threads) {}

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
