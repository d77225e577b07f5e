// Tasks that must all be done before any thread goes on, within one parallel_for. That saves waking
// the threads again.
#pragma once

#include <chrono>
#include <thread>

#include "kernels/cpu/runtime/parallel.h"
#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {

class Stage {
 public:
  Stage(int64_t tasks, int threads) : queue_(tasks, threads), left_(tasks) {}

  // It waits only for tasks that are running, so the threads need not run side by side.
  template <class Body>
  void run(int thread, Body body) {
    int64_t done = 0;
    const auto counted = [&](int64_t task) { body(task), ++done; };
    queue_.drain(thread, counted);
    left_.fetch_sub(done, std::memory_order_release);
    using Clock = std::chrono::steady_clock;
    const auto patience = Clock::now() + std::chrono::microseconds(kPollingMicroseconds);
    while (left_.load(std::memory_order_acquire) > 0) {
      if (Clock::now() > patience) std::this_thread::yield();
    }
  }

 private:
  TaskQueue queue_;
  std::atomic<int64_t> left_;
};

}  // namespace blocksparse::cpu
