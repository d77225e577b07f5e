// The entry to the CPU kernels.
#pragma once

#include <memory>

#include "kernels/common/ops/op.h"
#include "kernels/cpu/attention/outputs.h"
#include "kernels/cpu/runtime/executor.h"
#include "kernels/cpu/runtime/instruction_set.h"

namespace blocksparse::cpu {

// `call` has passed `infer_outputs`, and has memory for its outputs.
void run(const Call& call, const InstructionSet& set, Executor& executor);

// Runs the fused op, or its gradient, under each pass of a reordered layout, and joins the results
// in the outputs.
//
// The gradient must be given the joined `out` and `lse`. It is wrong unless there are more than
// kMostDecodedQueries and no lse is coarse, since each pass would else make its weights sum to 1.
class Passes {
 public:
  // False where another device stands in for the CPU.
  static bool are_available();

  // As `run`. The calls differ in their layout alone, and so have the same outputs.
  void add(const Call& call, const InstructionSet& set, Executor& executor);

 private:
  Outputs outputs_ = Outputs::kFresh;
  std::unique_ptr<QueryStatistics[]> statistics_;  // as in StatisticsSource
};

}  // namespace blocksparse::cpu
