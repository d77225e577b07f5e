// Cuts the fused backward kernel into tasks, which depend only on the call and the thread count.
//
// One task owns a key head of a sequence, and adds to its gradients in a fixed order. A key head
// that would keep other threads waiting is cut into shares of equal work.
#pragma once

#include <vector>

#include "kernels/cpu/attention/tiled/plan.h"

namespace blocksparse::cpu {

struct GradTask {
  int64_t sequence, key_head;
  int share, shares;
  double fraction;  // of the call's work
};

// The longest key heads come first. A key head's shares are adjacent.
// `work` is that of the whole call, in multiply-adds.
std::vector<GradTask> grad_tasks(const Attention& op, const TilePlan& plan, double work,
                                 int threads);

// Joins adjacent short tasks into batches. Returns where each batch starts, and then the end.
std::vector<int64_t> batches_of(const std::vector<GradTask>& tasks, int threads);

}  // namespace blocksparse::cpu
