// Narrows what a query of top_blocks chooses from to its Document.
#pragma once

#include "kernels/cpu/selection/means.h"
#include "kernels/cpu/selection/ranking.h"

namespace blocksparse::cpu {

// One worker's.
class Documents {
 public:
  Documents(const TopBlocks& top, const KeyPlaces& places, const Microkernels& kernels,
            Executor& executor);

  // Cuts off the places at either end that have no key of the segment of a row of q.
  PlaceRange trim(const Sequence& sequence, int row, PlaceRange places);

  // Leaves the blocks in which the query sees a key, and judges them by those keys alone. The offer
  // starts at `first_place`, and is what the last call of `trim` left.
  void keep_seen(const Sequence& sequence, const float* query, int first_place,
                 Candidates& candidates, Offer& offer);

 private:
  // Where a segment's keys lie. Adjacent queries mostly have the same.
  struct Segment {
    int64_t sequence = -1, id = 0;
    PlaceRange places{};
    bool is_solid =
        false;  // the places between the first and the last have no other segment's keys
  };

  void find(const Sequence& sequence, int64_t id, int first_place);
  float score_part(const Sequence& sequence, const float* query, int block, uint64_t keys);

  const TopBlocks& top_;
  const KeyPlaces& places_;
  RowMean mean_;
  Segment segment_;
  int* kept_bins_;
  float* part_;  // the mean of some keys of a block
};

}  // namespace blocksparse::cpu
