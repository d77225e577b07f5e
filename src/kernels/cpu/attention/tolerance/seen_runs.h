// A panel of a tile's walk as runs of keys, with the queries that see each in part or as a whole.
#pragma once

#include "kernels/cpu/attention/tiled/row_walk.h"
#include "kernels/cpu/attention/tolerance/microkernels.h"

namespace blocksparse::cpu {

inline int run_length(const Attention& op) { return std::min(kRunKeys, op.block_size()); }

struct SeenRun {
  RunInPanel place;
  int start;                          // the position of its first key, as the Sequence counts
  uint64_t some, whole;               // the lanes that see some of its keys, and those that see all
  uint32_t keys;                      // a bit for each that some lane sees
  uint16_t visible[kGroupPositions];  // for each lane; only where `some` and `whole` differ
};

// Calls visit(SeenRun) for each run of the panel, in order. `biases` is null, or the panel's.
template <class Visit>
void for_each_run(const RowWalk& walk, const float* biases, Visit visit) {
  const QueryTile& tile = walk.tile();
  const int length = run_length(tile.sequence.op());
  SeenRun run;
  bool is_open = false;
  const auto open = [&](int first_key, int row) {
    run.place = {&walk.panel(), first_key, length, biases, row};
    run.start = first_key - tile.sequence.k_shift;
  };
  const auto close = [&] {
    if (!std::exchange(is_open, false)) return;
    run.some = run.whole = run.keys = 0;
    for_each_bit(tile.filled, [&](int lane) {
      run.keys |= run.visible[lane];
      run.some |= uint64_t{run.visible[lane] != 0} << lane;
      run.whole |= uint64_t{run.visible[lane] == first_bits(length)} << lane;
    });
    if (run.some != 0) visit(run);
  };

  int row = 0;
  for (const KeyRun& keys : walk) {
    uint64_t seeing = 0;
    for_each_bit(keys.seeing, [&](int unit) { seeing |= first_bits(kUnit) << unit * kUnit; });
    seeing &= tile.filled;
    for (int done = 0; done < keys.keys;) {
      const int key = keys.first_key + done, into_run = key & (length - 1);
      if (!is_open || key - into_run != run.place.first_key) {
        close();
        open(key - into_run, row + done - into_run);
        if (!(keys.masked & keys.seeing) && into_run == 0 && done + length <= keys.keys) {
          run.some = run.whole = seeing;
          run.keys = first_bits(length);
          visit(run);
          done += length;
          continue;
        }
        std::fill_n(run.visible, kGroupPositions, 0);
        is_open = true;
      }
      for_each_bit(seeing, [&](int lane) {
        const bool is_masked = keys.masked >> lane / kUnit & 1;
        const uint8_t unit = is_masked ? keys.visible[lane] >> (keys.first_bit + done) : 0xff;
        run.visible[lane] |= unit << into_run;
      });
      done += kUnit;
    }
    row += keys.keys;
  }
  close();
}

}  // namespace blocksparse::cpu
