#include "kernels/cpu/attention/decode/plan.h"

#include <algorithm>

#include "kernels/cpu/attention/decode/key_walk.h"
#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {
namespace {

// The key heads that are best read together, if each has `sharing` queries.
int64_t widest_band(const Attention& op, int64_t sharing) {
  const bool heads_are_far = op.k.head_bytes >= op.k.row_bytes;
  if (heads_are_far && sharing > kMostQueriesOfFarHeads) return 1;
  if (heads_per_table(op) < op.q.heads) return 1;
  const int64_t bytes = std::max(op.k.size, op.v.size) * size_of(op.k.elements.dtype);
  const int64_t fitting = (heads_are_far ? kFarBandBytes : kBandBytes) / bytes;
  return clamp(std::min(fitting, kMostTaskQueries / sharing), 1, op.k.heads);
}

}  // namespace

DecodingPlan::DecodingPlan(const Attention& op, int threads, int most_parts,
                           bool (*takes)(const Attention&, const Placement&)) {
  const auto positions = [&](int64_t index) {
    const Placement sequence = op.placement(index);
    return takes(op, sequence) ? sequence.queries.count : 0;
  };
  int64_t queries = 0;
  for (int64_t index = 0; index < op.sequences; ++index) {
    most_positions_ = std::max(most_positions_, positions(index));
    queries += positions(index) * op.q.heads;
  }
  if (queries == 0) return;
  KeyWalk walk(op, most_positions_);
  const auto live_keys = [&](int64_t index, int64_t head, int64_t sharers) {
    const Sequence sequence(op, index, head);
    walk.start(sequence, sharers);
    return std::min<int64_t>(walk.length() * op.block_size(), sequence.keys.count);
  };
  most_parts = clamp(std::min(ceil_div(kEnoughParts, op.sequences * op.k.heads),
                              ceil_div(kMostKeptTotals, queries)),
                     1, most_parts);
  const auto parts_for = [&](int64_t keys) -> int {
    return clamp(keys / kLeastPartKeys, 1, most_parts);
  };
  const auto add_row = [&](DecodingTask task, int64_t keys) {
    const int64_t sharing = positions(task.sequence) * task.sharers;
    task.parts = parts_for(keys);
    task.first_total = kept_totals_;
    for (task.part = 0; task.part < task.parts; ++task.part) tasks_.push_back(task);
    if (task.parts > 1) kept_totals_ += task.parts * task.key_heads * sharing;
    most_sharing_ = std::max(most_sharing_, sharing);
    most_queries_ = std::max(most_queries_, task.key_heads * sharing);
    work_ += 1.0 * keys * task.key_heads * (op.k.size + op.v.size) *
             (sharing + kWorkPerCacheByte * size_of(op.k.elements.dtype));
  };

  const int64_t group = op.heads_per_key_head;
  for (int64_t index = 0; index < op.sequences; ++index) {
    const int64_t sharing = positions(index) * group;
    if (sharing == 0) continue;
    const int64_t first_keys = live_keys(index, 0, group);
    const int64_t bands = std::max(ceil_div(op.k.heads, widest_band(op, sharing)),
                                   ceil_div(threads, op.sequences * parts_for(first_keys)));
    const int64_t width = ceil_div(op.k.heads, bands);
    const int64_t slice = ceil_div(group, ceil_div(sharing, kMostTaskQueries));
    for (int64_t key_head = 0; key_head < op.k.heads; key_head += width) {
      const int key_heads = std::min(width, op.k.heads - key_head);
      for (int64_t first = 0; first < group; first += slice) {
        const int64_t head = key_head * group + first;
        const int sharers = std::min(slice, group - first);
        add_row({index, head, key_heads, sharers, 0, 0, 0},
                heads_per_table(op) == op.q.heads ? first_keys : live_keys(index, head, sharers));
      }
    }
  }
  finished_ = std::vector<std::atomic<int>>(tasks_.size());
}

}  // namespace blocksparse::cpu
