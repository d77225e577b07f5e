// The scores of a few rows, as in decoding. Each block is scored as soon as it has its mean, so the
// means are never stored: that would add an eighth to the traffic of 16-bit keys in blocks of 16.
#pragma once

#include "kernels/cpu/selection/means.h"

namespace blocksparse::cpu {

class EarlyScores {
 public:
  // Whether the scores take less room than the means.
  static bool serve(const Attention& op);

  EarlyScores(const TopBlocks& top, const KeyPlaces& places, const Microkernels& kernels,
              Executor& executor);

  // From a row of ids on. The scores have a column for each place, and kScoreMargin more.
  Tile queries(const Sequence& sequence, int row) const { return from(queries_, sequence, row); }
  Tile scores(const Sequence& sequence, int row) const { return from(scores_, sequence, row); }

 private:
  void average_queries(const TopBlocks& top, const Microkernels& kernels, Executor& executor);
  Tile from(Tile all, const Sequence& sequence, int row) const;
  Tile of_key_head(Tile all, int64_t key_head) const {
    return {all.data + key_head * rows_ * all.stride, all.stride};
  }

  const Attention& op_;
  int64_t rows_;  // of one key head: by head and then by row
  Tile queries_, scores_;
};

}  // namespace blocksparse::cpu
