// What comes before the judging of the blocks, and after it.
#include "kernels/cuda/launch.h"
#include "kernels/cuda/masks/narrowing.h"

namespace blocksparse::cuda {
namespace {

// A thread block opens all groups of one table, and lists those that have candidates. The order in
// which they take their room changes no result.
struct JobListKernel {
  static constexpr int kThreads = 256, kResident = 2;

  Narrowing plan;

  // As far as the sequence reaches.
  BS_DEVICE LineTable::Span candidates(const Sequence& sequence, uint32_t group) const {
    const GroupTable old = sequence.table(plan.old);
    const int own_size = plan.own_axis().block_size, size = plan.crossed_axis().block_size;
    bool meets = false;
    BS_NO_UNROLL
    for (int member = 0; member < old.members; ++member)
      meets |= plan.own_extent(sequence).overlaps(start_of_line(old.line(group, member), own_size),
                                                  own_size);
    const LineTable::Span span = old.span(group);
    const Extent crossed = plan.crossed_extent(sequence);
    if (!meets || crossed.count == 0 || !old.is_sound(span, plan.crossed_axis().blocks)) return {};
    const uint32_t first = old.lower_bound(span, crossed.first / size);
    const uint32_t end = old.lower_bound(span, (crossed.end() + size - 1) / size);
    return {first, end > first ? end - first : 0};
  }

  BS_DEVICE void operator()(HeadTask task) const {
    Narrowing::Counters* counters = plan.counters + plan.number(task);
    Job::Listed* listed = plan.listed + plan.number(task) * plan.jobs;
    if (thread_index() < 3) store_global(&counters->jobs + thread_index(), 0u);
    for (int n = thread_index(); n < plan.jobs; n += kThreads)
      store_global(listed + n, Job::Listed{-1, 0, 0, 0});
    sync_threads();
    const uint32_t groups = plan.table.groups;
    for (uint32_t group = thread_index(); group < groups; group += kThreads) {
      const auto [sequence, old_group] = plan.old_groups.item(task.sample, group);
      Job job{{sequence, group, uint32_t(old_group), 0}, {groups, 0}, {}};
      const LineTable::Span span = sequence < 0
                                       ? LineTable::Span{}
                                       : candidates(plan.sequence_of(task, sequence), old_group);
      if (span.count > 0) {
        const uint32_t n = count_global(&counters->jobs);
        const uint32_t place = fetch_add_global(&counters->entries, span.count);
        // Only a damaged table could need more room.
        if (n < uint32_t(plan.jobs) && uint64_t{place} + span.count <= plan.entry_room) {
          job.is.first = span.offset;
          job.entries = {groups + place, span.count};
          store_global(listed + n, job.is);
        }
      }
      plan.open(task, job);
    }
  }
};

// A warp moves the entries of one job that some member has kept to the front.
struct GapKernel {
  static constexpr int kThreads = 32, kResident = 16, kMostFields = 2 + kGroupPositions / 8;

  Narrowing plan;

  BS_DEVICE void operator()(HeadTask task) const {
    const Job job = plan.job(task, task.part);
    if (job.is.sequence < 0) return;
    const auto [offset, count] = job.entries;
    uint32_t end = offset;
    for (uint32_t first = 0; first < count; first += 32) {
      const uint32_t from = offset + first + lane_index();
      const bool is_kept =
          from < offset + count && load_global<uint32_t>(plan.record(task, from) + 1) != 0;
      const uint32_t to = take_in_turn(end, is_kept);
      const int width = is_kept && to != from ? 2 + plan.table.members : 0;
      uint32_t fields[kMostFields] = {};
      BS_UNROLL
      for (int n = 0; n < kMostFields; ++n) {
        if (n < width) fields[n] = load_global<uint32_t>(plan.record(task, from) + n);
      }
      sync_warp();
      BS_UNROLL
      for (int n = 0; n < kMostFields; ++n) {
        if (n < width) store_global(plan.record(task, to) + n, fields[n]);
      }
    }
    sync_warp();
    if (lane_index() == 0) store_global(plan.record(task, job.is.group) + 1, end - offset);
  }
};

}  // namespace

void list_jobs(const Narrowing& plan, Grid tables, const Stream& stream) {
  launch(JobListKernel{plan}, {tables.samples, tables.heads, 1}, 0, stream);
}

void close_gaps(const Narrowing& plan, Grid tables, const Stream& stream) {
  launch(GapKernel{plan}, {tables.samples, tables.heads, plan.jobs}, 0, stream);
}

}  // namespace blocksparse::cuda
