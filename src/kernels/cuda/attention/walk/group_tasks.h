// A few groups may hold much of a kernel's work: every query sees the sinks, and a global token
// sees every key. So a long group is split over thread blocks. Each leaves its sums in memory, and
// the last to do so adds them all, in a fixed order.
//
// The host cannot read the table, but it knows the number of its entries. It makes a ticket for
// each so many of them, and a long group takes the tickets that lie within its own entries.
#pragma once

#include "kernels/cuda/attention/sequences.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/partial_sums.h"
#include "kernels/cuda/primitives/sums.h"

namespace blocksparse::cuda {

// A task's part of a group.
struct GroupShare {
  Schedule::Item item;
  int split, splits;
};

// A thread's registers in memory, four at a time. They are read in the order of their writing.
template <int kThreads>
class SavedSums {
 public:
  BS_DEVICE explicit SavedSums(float4* first) : next_(first + thread_index()) {}

  BS_DEVICE void put(float4 x) { store_global(step(), x); }
  BS_DEVICE float4 take() { return load_global<float4>(step()); }

  // Leaves zeros.
  template <int kColumns>
  BS_DEVICE void move_from(Sums<kColumns>& sums) {
    BS_UNROLL
    for (const auto& at : sums.at) put({at[0], at[1], at[2], at[3]});
    sums = {};
  }
  template <int kColumns>
  BS_DEVICE void add_to(Sums<kColumns>& sums, PerRow factors = {{1, 1}}) {
    BS_UNROLL
    for (auto& at : sums.at) {
      const float4 x = take();
      at[0] += factors[0] * x.x, at[1] += factors[0] * x.y;
      at[2] += factors[1] * x.z, at[3] += factors[1] * x.w;
    }
  }

 private:
  BS_DEVICE float4* step() { return (next_ += kThreads) - kThreads; }

  float4* next_;
};

// The tasks of one head of one sample: first those of the tickets, and then the whole groups. Each
// is done by `pieces` thread blocks.
template <Owner kOwner>
struct GroupTasks {
  // Only so many first groups are split. A layout has its longest there, and a selection its sinks.
  static constexpr int kCandidates = 256;

  Schedule schedule;
  Divisor per_ticket{1};  // entries
  int tickets = 0;        // for each head of each sequence
  int ticket_tasks = 0;   // for each head of each sample
  float4* saved = nullptr;
  uint32_t* arrivals = nullptr;  // at each group's first ticket

  // Its sequence is negative if there is nothing to do. All lanes take part.
  BS_DEVICE GroupShare share(const Attention& op, int sample, int head, int task) const {
    constexpr GroupShare kNothing{{-1, 0}, 0, 1};
    if (task >= ticket_tasks) {
      const Schedule::Item item = schedule.item(sample, task - ticket_tasks);
      const bool is_split = tickets > 0 && item.sequence >= 0 &&
                            tickets_of(table_of(op, item.sequence, head), item.group).count > 0;
      return is_split ? kNothing : GroupShare{item, 0, 1};
    }
    const int sequence = sample + task / tickets, ticket = task % tickets;
    const GroupTable table = table_of(op, sequence, head);
    // Each lane looks at some groups, without a branch between the loads.
    GroupShare own = kNothing;
    BS_UNROLL
    for (int first = 0; first < kCandidates; first += 32) {
      const int group = first + lane_index();
      const Tickets found = tickets_of(table, group);
      if (ticket - found.first < found.count)
        own = {{sequence, group}, int(ticket - found.first), int(found.count)};
    }
    const uint32_t owners = ballot(own.item.sequence >= 0);
    if (owners == 0 || !schedule.is_sound()) return kNothing;
    const auto of_owner = [&](int x) -> int {
      return shuffle(x, count_bits(~owners & (owners - 1)));
    };
    return {{sequence, of_owner(own.item.group)}, of_owner(own.split), of_owner(own.splits)};
  }

  // The same once more, so that it need hold no registers meanwhile.
  BS_DEVICE GroupShare share_of(const Sequence& sequence, int task) const {
    return share(sequence.op(), sequence.sample, head_of(sequence), opaque(task));
  }

  // After the walk. Whether this thread block now has the whole group's sums, and is to write the
  // results. save(SavedSums) puts Kernel::kSavedFloats of each thread aside and resets them, and
  // add(SavedSums) adds those of a split. `flag` is the address of a spare word of shared memory.
  template <class Kernel, class Save, class Add>
  BS_DEVICE bool join(const Sequence& sequence, int part, int flag, Save save, Add add) const {
    constexpr int kPieces = Kernel::kPerGroup, kEach = Kernel::kThreads * Kernel::kSavedFloats / 4;
    if (part >= ticket_tasks * kPieces) return true;
    const Sequence again = anew(sequence);
    const GroupShare own = share_of(again, part / kPieces);
    const int64_t first =
        (again.sample * heads(again.op()) + head_of(again)) * ticket_tasks * kPieces + part -
        own.split * kPieces;
    const auto of_split = [&](int split) {
      return SavedSums<Kernel::kThreads>(saved + (first + split * kPieces) * kEach);
    };
    save(of_split(own.split));
    fence_global();
    sync_threads();
    if (thread_index() == 0) {
      store_shared(flag, count_global(arrivals + first));
      fence_global();
    }
    sync_threads();
    if (load_shared<int>(flag) + 1 < own.splits) return false;
    BS_NO_UNROLL
    for (int split = 0; split < own.splits; ++split) add(of_split(split));
    return true;
  }

  static BS_INLINE int64_t heads(const Attention& op) {
    return kOwner == Owner::kKeys ? op.k.heads : op.q.heads;
  }
  static BS_INLINE const GroupTable& tables(const Attention& op) {
    return kOwner == Owner::kKeys ? op.column_groups : op.row_groups;
  }

 private:
  struct Tickets {
    uint32_t first, count;  // none if the group stays whole
  };

  static BS_DEVICE int64_t head_of(const Sequence& sequence) {
    return kOwner == Owner::kKeys ? sequence.key_head : sequence.head;
  }

  // A key head goes by the table of its first query head.
  static BS_DEVICE GroupTable table_of(const Attention& op, int sequence, int head) {
    const int64_t query_head = kOwner == Owner::kKeys ? head * op.heads_per_key_head : head;
    return Sequence(op, sequence, query_head, /*may_be_paged=*/false).table(tables(op));
  }

  BS_DEVICE Tickets tickets_of(const GroupTable& table, int group) const {
    const bool may_split = group < kCandidates && group < table.groups;
    const LineTable::Span span = table.span(may_split ? group : 0);
    const Tickets own{per_ticket.quotient(span.offset - table.groups),
                      per_ticket.quotient(span.count)};
    const bool fits = uint64_t{own.first} + own.count <= static_cast<uint32_t>(tickets);
    return may_split && own.count >= 2 && fits ? own : Tickets{};
  }
};

// Chooses the tickets, which have no memory yet.
template <Owner kOwner>
GroupTasks<kOwner> plan_tasks(const Attention& op, Schedule schedule);

// In the order that ends soonest.
template <Owner kOwner>
Grid grid_of(const Attention& op, const GroupTasks<kOwner>& tasks, int pieces);

// Launches a fused kernel, whose `tasks` have been planned.
template <class Kernel>
void launch_tasks(Kernel kernel, const Attention& op, const Stream& stream) {
  auto& tasks = kernel.tasks;
  if (const int64_t count = op.batch * tasks.heads(op) * tasks.ticket_tasks * Kernel::kPerGroup) {
    tasks.saved = stream.workspace<float4>(count * Kernel::kThreads * Kernel::kSavedFloats / 4);
    tasks.arrivals = stream.workspace<uint32_t>(count);
    clear_words(tasks.arrivals, count, stream);
  }
  launch(kernel, grid_of(op, tasks, Kernel::kPerGroup), Kernel::Tiles::kBytes, stream);
}

}  // namespace blocksparse::cuda
