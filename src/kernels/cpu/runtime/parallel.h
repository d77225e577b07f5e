// Shares tasks out among an executor's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "kernels/cpu/runtime/executor.h"
#include "kernels/cpu/runtime/float_mode.h"
#include "kernels/cpu/runtime/streaming.h"
#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {

// Each worker starts on its own run of tasks, whose data it then finds in its cache, and helps with
// the others' when that is done.
class TaskQueue {
 public:
  TaskQueue(int64_t tasks, int workers) : runs_(workers) {
    const int64_t share = ceil_div(tasks, workers);
    for (int worker = 0; worker < workers; ++worker) {
      runs_[worker].next = worker * share;
      runs_[worker].end = std::min(tasks, (worker + 1) * share);
    }
  }

  template <class Body>
  void drain(int worker, Body& body) {
    for (size_t step = 0; step < runs_.size(); ++step) {
      Run& run = runs_[(worker + step) % runs_.size()];
      for (int64_t task; (task = run.next.fetch_add(1, std::memory_order_relaxed)) < run.end;) {
        body(task);
      }
    }
  }

 private:
  struct alignas(64) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };

  std::vector<Run> runs_;
};

// Calls worker(task) for each task. `work` is their cost together, in multiply-adds. The workers
// are made on the calling thread and own all the memory they need, since they must not throw.
template <class MakeWorker>
void parallel_for(Executor& executor, int64_t tasks, double work, MakeWorker make_worker) {
  if (tasks == 0) return;
  const double useful = std::min<double>(tasks, work / kWorkPerThread);
  const int count = std::max<int>(1, std::min<double>(executor.threads(), useful));
  struct alignas(64) Aligned {
    decltype(make_worker()) worker;
  };
  std::vector<Aligned> workers;
  workers.reserve(count);
  for (int index = 0; index < count; ++index) workers.push_back({make_worker()});
  TaskQueue queue(tasks, count);
  executor.run(count, [&](int index) {
    const FlushedDenormals flushed;
    queue.drain(index, workers[index].worker);
    finish_streaming();
  });
}

}  // namespace blocksparse::cpu
