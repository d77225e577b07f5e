// Cuts a decoding call into tasks.
#pragma once

#include <atomic>
#include <vector>

#include "kernels/common/attention/attention.h"

namespace blocksparse::cpu {

// One part of the keys of one sequence, for a band of adjacent key heads and all their query heads,
// or for one key head and a slice of them.
struct DecodingTask {
  int64_t sequence, first_head;
  int key_heads, sharers;  // the latter for each key head
  int part, parts;
  int64_t first_total;  // if there are several parts: where their totals are kept, part by part
};

// The parts and slices decide the order of the sums, so they go by the shapes and the layout alone.
// The bands change no bit, and go by the strides and the threads.
class DecodingPlan {
 public:
  // For the sequences that it `takes`, in up to `most_parts` a row. `op` has been checked.
  DecodingPlan(const Attention& op, int threads, int most_parts,
               bool (*takes)(const Attention&, const Placement&));

  const std::vector<DecodingTask>& tasks() const { return tasks_; }
  double work() const { return work_; }  // in multiply-adds, with reading counted as some
  int most_positions() const { return most_positions_; }  // that a sequence has queries for
  int64_t most_queries() const { return most_queries_; }  // of all the heads of a task
  int64_t most_sharing() const { return most_sharing_; }  // of those of one key head
  int64_t kept_totals() const { return kept_totals_; }

  // Notes that a task has kept its totals. True for the last part to do so, which then sees all.
  bool finishes_last(int64_t index) {
    const DecodingTask& task = tasks_[index];
    return finished_[index - task.part].fetch_add(1, std::memory_order_acq_rel) + 1 == task.parts;
  }

 private:
  std::vector<DecodingTask> tasks_;
  std::vector<std::atomic<int>> finished_;  // at each first part
  double work_ = 0;
  int most_positions_ = 0;
  int64_t most_queries_ = 0, most_sharing_ = 0, kept_totals_ = 0;
};

}  // namespace blocksparse::cpu
