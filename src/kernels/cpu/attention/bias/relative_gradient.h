// The gradients of relative_bias and alibi_slopes. Each task of the backward kernel has sums of its
// own, which are added up in the order of the tasks.
#pragma once

#include <vector>

#include "kernels/cpu/attention/tiled/backward_tasks.h"
#include "kernels/cpu/micro/microkernels.h"
#include "kernels/cpu/runtime/executor.h"

namespace blocksparse::cpu {

// Of one head in one task. In float64, since one sum may have millions of terms.
struct RelativeSums {
  LagSums relative;  // only for the lags that the sequence has, so short ones take little memory
  double slope;
};

class RelativeGradients {
 public:
  RelativeGradients(const AttentionGrad& grad, const std::vector<GradTask>& tasks,
                    Executor& executor);

  // Clears a task's sums, and returns those of the first head that shares its key head.
  RelativeSums* begin(int64_t task);
  // Writes all of both gradients, once all tasks are done.
  void write(Executor& executor) const;

 private:
  void write(int64_t sample, int64_t head, double* totals) const;

  const AttentionGrad& grad_;
  const Attention& op_;
  std::vector<RelativeSums> sums_;              // [tasks, heads_per_key_head]
  std::vector<std::vector<int64_t>> tasks_of_;  // [batch, key heads]
  int64_t doubles_ = 0;                         // of all the LagSums
};

}  // namespace blocksparse::cpu
