// Launches a kernel that finds its task as the fused ones do, and then only counts its steps.
#include "emulator/task_steps.h"

#include "kernels/common/attention_arguments.h"
#include "kernels/cuda/column_splits.h"
#include "kernels/cuda/gather.h"

namespace emulator {
namespace {

using namespace blocksparse;
using namespace blocksparse::cuda;

template <Owner kOwner>
struct CountingKernel {
  static constexpr int kThreads = 32, kResident = 1;
  static constexpr bool kOwnsKeys = kOwner == Owner::kKeys;

  Attention op;
  ColumnSplits splits;
  int* steps;

  void operator()(HeadTask task) const {
    const Share share = splits.share(op, {}, task.sample, task.head, task.part);
    if (share.item.sequence < 0 || lane_index() != 0) return;
    const int heads = kOwnsKeys ? op.heads_per_key_head : 1;
    for (int head = task.head * heads; head < (task.head + 1) * heads; ++head) {
      const Sequence sequence(op, share.item.sequence, head);
      const Gather<kOwner> gather(
          sequence, sequence.table(kOwnsKeys ? op.column_groups : op.row_groups), share.item.group);
      const int all = Pipeline<kGroupPositions / kUnitRows>::steps_for(gather.units());
      steps[block_index()] += Steps::of_split(all, share.split, share.splits).count;
    }
  }
};

template <Owner kOwner>
std::vector<int> count(const Attention& op, ColumnSplits splits, const GroupTable& table) {
  const Grid grid = grid_of_pass(op, kOwner, splits.tasks(op) + table.groups);
  std::vector<int> steps(grid.samples * grid.heads * grid.parts);
  blocksparse::cuda::launch(CountingKernel<kOwner>{op, splits, steps.data()}, grid, 0, {});
  return steps;
}

}  // namespace

std::vector<int> task_steps(Call call, bool is_key_pass) {
  call.outputs = infer_outputs(call);
  const Attention op = attention_of(call);
  return is_key_pass ? count<Owner::kKeys>(op, ColumnSplits::plan(op), op.column_groups)
                     : count<Owner::kQueries>(op, {}, op.row_groups);
}

}  // namespace emulator
