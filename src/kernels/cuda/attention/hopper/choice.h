// Which calls go to the `wgmma` kernels. The host cannot read a table, so it goes by their shapes.
#pragma once

#include "kernels/cuda/attention/kinds.h"
#include "kernels/cuda/attention/variants.h"
#include "kernels/cuda/attention/walk/group.h"

namespace blocksparse::cuda::hopper {

// The share of a group's members that have a block which it gathers.
inline double fullness(const Attention& op, const GroupTable& groups) {
  if (op.selection.is_all) return 1;
  if (!op.selection.is_given) {
    const int64_t entries = op.narrowed.old_entries ? op.narrowed.old_entries : groups.entries();
    return 1.0 * op.rows.entries() / std::max<int64_t>(groups.members * entries, 1);
  }
  // At worst its rows choose at random, among half the blocks if it is causal.
  const Selection& selection = op.selection;
  const double among = std::max(op.keys.blocks * (selection.is_causal ? 0.5 : 1), 1.0);
  return std::max(1.0 * selection.queries_per_row / kGroupPositions, selection.count / among);
}

// Launches the kernel, and counts it, if they take it. All 64 rows of a group multiply all that it
// gathers, so below half full `mma.sync` is faster, whose warps leave out what they do not see.
template <class Run>
bool run_if_suited(const Attention& op, const GroupTable& groups,
                   std::initializer_list<Dense> tensors, Run run) {
  const bool suits = (are_copyable<BFloat16>(tensors) || are_copyable<Float16>(tensors)) &&
                     largest_size(op) <= 128 && fullness(op, groups) >= 0.5;
  if (!allows_hopper_kernels() || !suits || attribute(cudaDevAttrComputeCapabilityMajor) != 9)
    return false;
  run();
  ++hopper_launches;
  return true;
}

}  // namespace blocksparse::cuda::hopper
