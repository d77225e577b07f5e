// Exact attention of a tile's queries to the runs that they keep, with no score for any other.
#pragma once

#include "kernels/common/attention/softmax_state.h"
#include "kernels/cpu/attention/tolerance/run_cache.h"

namespace blocksparse::cpu {

class KeptRuns {
 public:
  KeptRuns(const Attention& op, const Microkernels& kernels, Executor& executor);

  // The weighted sums of the values go to `sums`, a row for each lane.
  void begin(const QueryTile& tile, Tile sums);
  // Adds a run for some `lanes`, and prefetches the one at position `next_start`.
  void add(const Sequence& sequence, const SeenRun& run, uint64_t lanes, int next_start);
  // Of the runs so far.
  SoftmaxState<> softmax(int lane) const;

 private:
  const Attention& op_;
  const Microkernels& kernels_;
  const Arithmetic& arithmetic_;
  TileShape query_shape_, key_shape_, value_shape_;
  int64_t depth_;  // as in KeptRun
  float *queries_, *key_rows_;
  RunCache operands_;  // the transposed keys, and then the values
  KeptTotals totals_;
};

}  // namespace blocksparse::cpu
