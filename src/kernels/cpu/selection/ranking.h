// From one row's scores to its ids.
#pragma once

#include "kernels/common/sparsity/top_blocks.h"
#include "kernels/cpu/runtime/executor.h"

namespace blocksparse::cpu {

class Ranking {
 public:
  static constexpr int kMargin = 16;  // floats after a row's scores that may be overwritten

  Ranking(const TopBlocks& top, Executor& executor);

  // Chooses among `count` ascending blocks, all of them candidates. Spoils their scores.
  void choose(const Candidates& candidates, const int* blocks, float* scores, int count,
              uint32_t* ids);

 private:
  int wanted_;
  uint64_t* heap_;
};

}  // namespace blocksparse::cpu
