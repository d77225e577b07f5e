// Walks over a chunk's key blocks, and for each over panels of up to 64 members that chose it.
#pragma once

#include <optional>

#include "kernels/cpu/attention/per_query/chunks.h"

namespace blocksparse::cpu {

class ChunkWalk {
 public:
  // Each member has a record of `record_words`, which the walk has prefetched. One more record,
  // numbered spare(), fills up the panels.
  ChunkWalk(const Attention& op, const ChunkPlan& plan, int64_t record_words,
            const Microkernels& kernels, Executor& executor);

  Tile records() const { return records_; }
  uint32_t spare() const { return spare_; }
  Lookahead& lookahead() { return lookahead_; }

  void begin(const Chunk& chunk);
  // Calls enter(list) for each key block, and then visit() for each of its panels.
  template <class Enter, class Visit>
  void run(Enter enter, Visit visit) {
    for (const Choosers::List& list : choosers_.lists()) {
      expect_next_keys(list);
      enter(list);
      for (int done = 0; done < list.count;) {
        done += make_panel(list, done);
        expect_next_records(list, done);
        visit();
      }
    }
  }

  // A block's rows of k or v, with zeros for hidden and missing keys.
  Patch key_rows(const Choosers::List& list, const Dense& dense) const;

  const ScorePanel& panel() const { return panel_; }
  const uint32_t* members() const { return members_; }  // for each lane of the panel
  // The lanes up to the last unit that has a member. Only products along the lanes need the rest.
  int used_lanes() const { return used_lanes_; }
  // As Arithmetic::weigh takes them.
  const float* biases() const { return biases_; }

 private:
  static constexpr int kRunKeys = 32, kRuns = kMostBlockSize / kRunKeys;

  // Takes members from the `first` on, and returns how many.
  int make_panel(const Choosers::List& list, int first);
  void find_visible(const Choosers::List& list, int count);
  void find_biases(const Choosers::List& list, int count);
  uint64_t keys_in_segment(int start, int64_t segment) const;
  void expect_next_keys(const Choosers::List& list);
  void expect_next_records(const Choosers::List& list, int done);

  const Attention& op_;
  const Microkernels& kernels_;
  Choosers choosers_;
  uint32_t spare_;
  int64_t record_words_;
  Tile records_;
  float* biases_;
  void* gathered_ = nullptr;  // [lanes, keys] of the dense bias, in its own type
  std::optional<Chunk> chunk_;
  ScorePanel panel_;
  int used_lanes_ = 0;
  KeyRun runs_[kRuns];
  uint32_t members_[kGroupPositions], visible_[kRuns][kGroupPositions];
  int32_t positions_[kGroupPositions] = {};
  Lookahead lookahead_;
};

}  // namespace blocksparse::cpu
