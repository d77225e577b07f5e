#include "kernels/cpu/attention/decode/plan.h"

#include <algorithm>

#include "kernels/cpu/attention/decode/key_walk.h"
#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {
namespace {

// The key heads that are best read together.
int64_t widest_band(const Attention& op) {
  const bool heads_are_inner = op.k.head_bytes < op.k.row_bytes;
  if (!heads_are_inner || heads_per_table(op) < op.q.heads) return 1;
  const int64_t bytes = std::max(op.k.size, op.v.size) * size_of(op.k.elements.dtype);
  return clamp(kBandBytes / bytes, 1, op.k.heads);
}

}  // namespace

DecodingPlan::DecodingPlan(const Attention& op, int threads, int most_parts,
                           bool (*takes)(const Attention&, const Placement&)) {
  const auto positions = [&](int64_t index) {
    const Placement sequence = op.placement(index);
    return takes(op, sequence) ? sequence.queries.count : 0;
  };
  for (int64_t index = 0; index < op.sequences; ++index) {
    most_positions_ = std::max(most_positions_, positions(index));
  }
  KeyWalk walk(op, most_positions_);
  const auto live_keys = [&](int64_t index, int64_t key_head) {
    const Sequence sequence(op, index, key_head * op.heads_per_key_head);
    walk.start(sequence);
    return std::min<int64_t>(walk.length() * op.block_size(), sequence.keys.count);
  };
  most_parts = clamp(ceil_div(kEnoughParts, op.sequences * op.k.heads), 1, most_parts);
  const auto parts_for = [&](int64_t keys) -> int {
    return clamp(keys / kLeastPartKeys, 1, most_parts);
  };

  for (int64_t index = 0; index < op.sequences; ++index) {
    const int64_t sharing = positions(index) * op.heads_per_key_head;
    if (sharing == 0) continue;
    const int64_t first_keys = live_keys(index, 0);
    const int64_t bands = std::max(ceil_div(op.k.heads, widest_band(op)),
                                   ceil_div(threads, op.sequences * parts_for(first_keys)));
    const int64_t width = ceil_div(op.k.heads, bands);
    for (int64_t first = 0; first < op.k.heads; first += width) {
      const int64_t keys = heads_per_table(op) == op.q.heads ? first_keys : live_keys(index, first);
      const int heads = std::min(width, op.k.heads - first), parts = parts_for(keys);
      for (int part = 0; part < parts; ++part) {
        tasks_.push_back({index, first, heads, part, parts, kept_totals_});
      }
      if (parts > 1) kept_totals_ += parts * heads * sharing;
      most_queries_ = std::max(most_queries_, heads * sharing);
      work_ += 1.0 * keys * heads * (op.k.size + op.v.size) *
               (sharing + kWorkPerCacheByte * size_of(op.k.elements.dtype));
    }
  }
  finished_ = std::vector<std::atomic<int>>(tasks_.size());
}

}  // namespace blocksparse::cpu
