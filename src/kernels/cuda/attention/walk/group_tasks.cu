#include "kernels/cuda/attention/walk/group_tasks.h"

namespace blocksparse::cuda {
namespace {

// The axis that a kernel walks along.
template <Owner kOwner>
const Axis& crossed(const Attention& op) {
  return kOwner == Owner::kKeys ? op.queries : op.keys;
}

}  // namespace

template <Owner kOwner>
GroupTasks<kOwner> plan_tasks(const Attention& op, Schedule schedule) {
  // So many tickets for each multiprocessor take 50 MB on an H100, for the keys' kernel at heads of
  // 128. With fewer steps, a split would cost more than it saves.
  constexpr int kTicketsEach = 6, kLeastSteps = 16, kLeastStepsOfWalk = 4;
  constexpr bool kOwnsKeys = kOwner == Owner::kKeys;
  GroupTasks<kOwner> tasks{schedule};
  const int64_t entries = tasks.tables(op).entries(), size = crossed<kOwner>(op).block_size;
  const int64_t walks = kOwnsKeys ? op.heads_per_key_head : 1;
  const int64_t least =
      std::max<int64_t>(ceil_div(kLeastSteps, walks), kLeastStepsOfWalk) * kGroupPositions / size;
  const int64_t positions = kOwnsKeys       ? op.q_side.rows
                            : op.is_paged() ? op.k_side.limit
                                            : op.k_side.rows;
  // A split takes each group for every sequence.
  if (positions < 2 * least * size || op.narrowed.sequence_of_group) return tasks;

  const double work = 1.0 * op.sequences * tasks.heads(op) * entries;
  const double per_ticket = std::max<double>(least, work / (kTicketsEach * multiprocessors()) + 1);
  if (std::min<int64_t>(crossed<kOwner>(op).blocks, entries) < 2 * per_ticket) return tasks;
  tasks.per_ticket = Divisor(per_ticket);
  tasks.tickets = entries / tasks.per_ticket.value();
  tasks.ticket_tasks = op.is_packed() ? op.sequences * tasks.tickets : tasks.tickets;
  return tasks;
}

template <Owner kOwner>
Grid grid_of(const Attention& op, const GroupTasks<kOwner>& tasks, int pieces) {
  // The last heads must have enough work to keep the chip busy for as long as one group may take.
  constexpr int kMostResident = 4;
  const int64_t entries = tasks.tables(op).entries() + 1;
  const int64_t longest = std::min<int64_t>(crossed<kOwner>(op).blocks, entries);
  const int64_t last_heads = 1 + kMostResident * multiprocessors() * longest / entries;
  // Side by side, many long heads would push each other's rows out of the L2 cache. Such a table is
  // sparse, so only a few of its groups can be long.
  constexpr int64_t kFewHeads = 16, kCachedBytes = 32 << 20, kGroupsToEachLong = 16;
  const double bytes = 1.0 * std::min(last_heads, op.batch * tasks.heads(op)) *
                       crossed<kOwner>(op).length * (op.k.size + op.v.size) *
                       size_of(op.q.elements.dtype);
  const int64_t groups = tasks.schedule.items;
  const int64_t first_groups = last_heads <= kFewHeads || bytes <= kCachedBytes
                                   ? groups
                                   : ceil_div(groups, kGroupsToEachLong);
  return {op.batch, tasks.heads(op), (tasks.ticket_tasks + groups) * pieces, last_heads,
          (tasks.ticket_tasks + first_groups) * pieces};
}

template GroupTasks<Owner::kQueries> plan_tasks(const Attention&, Schedule);
template GroupTasks<Owner::kKeys> plan_tasks(const Attention&, Schedule);
template Grid grid_of(const Attention&, const GroupTasks<Owner::kQueries>&, int);
template Grid grid_of(const Attention&, const GroupTasks<Owner::kKeys>&, int);

}  // namespace blocksparse::cuda
