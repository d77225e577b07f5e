// The results of a tile of queries under `tolerance`. It walks along the tile's keys twice: first
// to screen them, and then to attend to the runs that each query keeps.
#pragma once

#include "kernels/cpu/attention/tiled/forward.h"
#include "kernels/cpu/attention/tolerance/kept_runs.h"
#include "kernels/cpu/attention/tolerance/screen.h"

namespace blocksparse::cpu {

// Whether some tile of the call may be long enough for the screen. `op` has been checked.
bool may_screen(const Attention& op);

class ScreenedForward {
 public:
  ScreenedForward(const Attention& op, const InstructionSet& set, const TileForward& exact,
                  Executor& executor);

  // Writes the tile's results through `exact`. Returns false instead if all its queries keep all
  // their keys, since `exact` computes that faster.
  bool run(const QueryTile& tile, const TileForward& exact);

 private:
  struct Pending {
    int start;       // as in SeenRun
    uint64_t lanes;  // that have not yet attended to the run
  };

  template <class Visit>
  void for_each_run_of(RowWalk& walk, Visit visit);
  // Returns how many scores it has computed already, in runs.
  int64_t screen(const QueryTile& tile);
  void attend(RowWalk& walk);

  const Attention& op_;
  int lanes_;
  Screen screen_;
  KeptRuns kept_;
  PanelBiases biases_;
  TileForward::State state_;
  Pending* pending_;  // for each run of the tile
  int64_t runs_ = 0;
};

}  // namespace blocksparse::cpu
