// From one row's scores to its ids.
#pragma once

#include "kernels/common/sparsity/top_blocks.h"
#include "kernels/cpu/micro/microkernels.h"
#include "kernels/cpu/runtime/executor.h"

namespace blocksparse::cpu {

// The ascending bins of a row's candidates, and their scores, with room for kScoreMargin more.
// Only the blocks that do not come first need a score, and only if there are more than are wanted.
struct Offer {
  const int* bins;
  float* scores;
  int count;
};

class Ranking {
 public:
  // The candidates that are still in the running, by their ascending numbers in the offer. A block
  // that comes first has the score NaN.
  struct Shortlist {
    uint32_t* numbers;
    float* scores;
    int count;
  };

  // For offers of up to `most` blocks.
  Ranking(int wanted, int most, const Microkernels& kernels, Executor& executor);

  // Spoils the offer's scores.
  void choose(const Candidates& candidates, const Offer& offer, uint32_t* ids);

  // The steps of `choose`, for an offer of more blocks than are wanted. The first keeps the best,
  // all that are within `slack` of one of those, and a few more.
  Shortlist shortlist(const Candidates& candidates, const Offer& offer, float slack);
  // A threshold that at least the wanted number pass, and no more unless scores tie.
  Cut cut(const Shortlist& list) const;
  // Leaves those that pass.
  void shorten(Shortlist& list, float threshold);
  // Writes the ids of the best.
  void finish(const Candidates& candidates, const Offer& offer, Shortlist& list, uint32_t* ids);

 private:
  const ChoosingKernels& kernels_;
  int wanted_;
  uint32_t *numbers_, *passing_;
  float* scores_;
  uint64_t* heap_;
};

}  // namespace blocksparse::cpu
