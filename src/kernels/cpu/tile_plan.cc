#include "kernels/cpu/tile_plan.h"

#include <algorithm>

namespace blocksparse::cpu {

TilePlan::TilePlan(const Attention& op) : table_(op.rows), heads_(op.q.heads), starts_{0} {
  for (int64_t sequence = 0; sequence < op.sequences; ++sequence) {
    const BlockRange rows(op.placement(sequence).queries, op.block_size());
    for (int row = rows.first; row < rows.end; ++row) groups_.push_back(row);
    starts_.push_back(groups_.size());
  }
}

HeadTask TilePlan::task(int64_t number) const {
  const auto next = std::upper_bound(starts_.begin(), starts_.end(), number / heads_);
  const int64_t sequence = next - starts_.begin() - 1, own = number - starts_[sequence] * heads_;
  return {sequence, own / tiles(sequence), own % tiles(sequence)};
}

int most_key_blocks(const Attention& op) {
  int most = 0;
  for (int64_t sequence = 0; sequence < op.sequences; ++sequence)
    most = std::max(most, BlockRange(op.placement(sequence).keys, op.block_size()).count());
  return most;
}

}  // namespace blocksparse::cpu
