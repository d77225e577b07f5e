// Bounds the weight of each run of keys for a tile's queries, and chooses the runs that they drop.
// micro/screen.h has the arithmetic, and the proof of the bound.
#pragma once

#include "kernels/common/attention/softmax_state.h"
#include "kernels/cpu/attention/tolerance/run_cache.h"
#include "kernels/cpu/runtime/instruction_set.h"

namespace blocksparse::cpu {

class Screen {
 public:
  Screen(const Attention& op, const InstructionSet& set, int64_t most_runs, Executor& executor);

  void begin(const QueryTile& tile);
  // Takes each of the tile's runs in turn. Of the `wanted` lanes, which see the whole run, returns
  // those for which it has found bounds. The others cannot drop the run.
  uint64_t judge(const Sequence& sequence, const SeenRun& run, uint64_t wanted);
  // Tells it the weight of all the runs that it has not judged for a lane.
  void add_known_weight(int lane, SoftmaxState<> known);
  // For each run, the lanes that drop it.
  const uint64_t* choose();

 private:
  const RoundedRun* rounded(const Sequence& sequence, const SeenRun& run);

  const Attention& op_;
  const Arithmetic& floats_;
  const ScreenKernels& kernels_;
  TileShape query_shape_, key_shape_, value_shape_;
  float *rows_, *transposed_, *values_;  // of the queries or keys that are being rounded
  RunCache keys_;
  RoundedQueries queries_;
  ScoreRule rule_;
  LowerBounds lower_;
  float* upper_;  // [runs, kGroupPositions]
  uint64_t* dropping_;
  int64_t runs_ = 0;
};

}  // namespace blocksparse::cpu
