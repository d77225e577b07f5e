// Launches a kernel that finds its task as the fused ones do, and then only counts its steps.
#include "emulator/task_steps.h"

#include "kernels/common/ops/attention_arguments.h"
#include "kernels/cuda/attention/walk/gather.h"
#include "kernels/cuda/attention/walk/group_tasks.h"

namespace emulator {
namespace {

using namespace blocksparse;
using namespace blocksparse::cuda;

template <Owner kOwner>
struct CountingKernel {
  static constexpr int kThreads = 32, kResident = 1;
  static constexpr bool kOwnsKeys = kOwner == Owner::kKeys;

  Attention op;
  GroupTasks<kOwner> tasks;
  int* steps;

  void operator()(HeadTask task) const {
    const GroupShare share = tasks.share(op, task.sample, task.head, task.part);
    if (share.item.sequence < 0 || lane_index() != 0) return;
    const int heads = kOwnsKeys ? op.heads_per_key_head : 1;
    for (int head = task.head * heads; head < (task.head + 1) * heads; ++head) {
      const Sequence sequence(op, share.item.sequence, head);
      const Gather<kOwner> gather(sequence, sequence.table(tasks.tables(op)), share.item.group,
                                  share.split, share.splits);
      steps[block_index()] += Pipeline<kGroupPositions / kUnitRows>::steps_for(gather.units());
    }
  }
};

template <Owner kOwner>
std::vector<int> count(const Attention& op) {
  const auto tasks = plan_tasks<kOwner>(op, {nullptr, GroupTasks<kOwner>::tables(op).groups});
  const Grid grid = grid_of(op, tasks, 1);
  std::vector<int> steps(grid.samples * grid.heads * grid.parts);
  blocksparse::cuda::launch(CountingKernel<kOwner>{op, tasks, steps.data()}, grid, 0, {});
  return steps;
}

}  // namespace

std::vector<int> task_steps(Call call, bool is_key_pass) {
  call.outputs = infer_outputs(call);
  const Attention op = attention_of(call);
  return is_key_pass ? count<Owner::kKeys>(op) : count<Owner::kQueries>(op);
}

}  // namespace emulator
