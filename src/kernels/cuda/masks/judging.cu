// Writes an entry for each candidate: which members see something of the block, and their masks.
#include "kernels/cuda/launch.h"
#include "kernels/cuda/masks/narrowing.h"

namespace blocksparse::cuda {
namespace {

BS_DEVICE uint32_t flags_of_16(const uint8_t* bytes) {
  const uint4 x = load_global<uint4>(bytes);
  return flags_of_bytes(uint64_t{x.y} << 32 | x.x) | flags_of_bytes(uint64_t{x.w} << 32 | x.z) << 8;
}

// A bit for each of up to 64 bytes: is it not 0?
BS_DEVICE uint64_t pack_flags(const uint8_t* bytes, int count) {
  uint64_t word = 0;
  if (count == 64 && is_aligned(bytes)) {  // its loads overlap
    BS_UNROLL
    for (int n = 0; n < 64; n += 16) word |= uint64_t{flags_of_16(bytes + n)} << n;
    return word;
  }
  BS_NO_UNROLL
  for (int n = 0; n < count;) {
    const bool is_wide = n + 16 <= count && is_aligned(bytes + n);
    const uint64_t flags = is_wide ? flags_of_16(bytes + n) : load_global<uint8_t>(bytes + n) != 0;
    word |= flags << n;
    n += is_wide ? 16 : 1;
  }
  return word;
}

// Whether some elements of a bias are all -inf.
BS_DEVICE bool is_all_hiding(Elements bias, int count) {
  const uint32_t hiding = hiding_bits(bias.dtype);
  const char *at = static_cast<const char*>(bias.data), *end = at + count * size_of(bias.dtype);
  BS_NO_UNROLL
  while (at < end) {
    if (end - at >= 16 && is_aligned(at)) {
      const uint4 x = load_global<uint4>(at);
      if ((x.x ^ hiding) | (x.y ^ hiding) | (x.z ^ hiding) | (x.w ^ hiding)) return false;
      at += 16;
    } else {
      const int shift = reinterpret_cast<uintptr_t>(at) % 4 * 8;
      if (load_global<uint16_t>(at) != static_cast<uint16_t>(hiding >> shift)) return false;
      at += 2;
    }
  }
  return true;
}

// Several thread blocks share the candidates of a job. A warp judges one at a time, and a thread
// writes one that needs no judging.
struct JudgingKernel {
  static constexpr int kThreads = 128, kResident = 4, kWarps = kThreads / 32;

  Narrowing plan;
  int parts;  // of a job

  // One query of one member, against the keys of its block. A candidate has at most 64 of these.
  struct Row {
    int member, query;
    uint64_t seen;
    bool exists, sees_some, sees_all;
  };

  BS_DEVICE void operator()(HeadTask task) const {
    const uint32_t n = uint32_t(task.part) / parts, part = uint32_t(task.part) % parts;
    const Job job = plan.job(task, n);
    if (!plan.has_old() && part == 0 && thread_index() == 0) plan.open(task, job);
    if (job.is.sequence < 0) return;
    const Sequence sequence = plan.sequence_of(task, job.is.sequence);
    const LineTable::Span judged =
        plan.may_drop() ? LineTable::Span{0, job.entries.count} : job.diagonal;
    for (uint32_t at = part * kThreads + thread_index(); at < job.entries.count;
         at += parts * kThreads) {
      if (at - judged.offset >= judged.count) write_full(task, job, at);
    }
    BS_NO_UNROLL
    for (uint32_t at = part * kWarps + warp_index(); at < judged.count; at += parts * kWarps)
      judge(task, job, sequence, judged.offset + at);
  }

  BS_DEVICE void write_full(HeadTask task, const Job& job, uint32_t at) const {
    uint32_t* fields = plan.record(task, job.entries.offset + at);
    store_global(fields, job.is.first + at);
    store_global(fields + 1, (1u << plan.table.members) - 1);
    BS_NO_UNROLL
    for (int member = 0; member < plan.table.members; ++member)
      store_global(fields + 2 + member, kFullBlock);
  }

  // Whether the bias hides these keys from a query, in all heads of the table.
  BS_DEVICE bool bias_hides(const Sequence& sequence, int query, const Extent& keys) const {
    const DenseBias& bias = plan.op.scores.biases.dense;
    if (!bias.is_given()) return false;
    const int heads = bias.head_stride ? plan.sharing.sharers : 1;
    BS_NO_UNROLL
    for (int head = 0; head < heads; ++head) {
      const Elements row =
          bias.row(sequence.sample, sequence.head + head, sequence.queries.row_of(query));
      if (!is_all_hiding(row + keys.row_of(keys.first), keys.count)) return false;
    }
    return true;
  }

  BS_DEVICE Row look(const Job& job, const Sequence& sequence, uint32_t entry, uint32_t cross,
                     int number) const {
    const Attention& op = plan.op;
    const int per_member = op.queries.block_size, size = op.keys.block_size;
    Row row{number / per_member, 0, 0, false, false, true};
    if (row.member >= plan.table.members) return row;
    const uint32_t line = plan.line(sequence, job.is.old_group, row.member);
    const int start = start_of_line(plan.owns_keys() ? line : cross, size);
    row.query = start_of_line(plan.owns_keys() ? cross : line, per_member) + number % per_member;
    // In a shared element mask, the row of an absent query may be that of another group's query.
    row.exists = !plan.has_masks_by_keys() || sequence.queries.contains(row.query);
    const Extent keys = sequence.keys.within(start, size);
    if (keys.count == 0 || !sequence.queries.contains(row.query)) return row;

    const int shift = keys.first - start;
    const uint64_t present = first_bits(keys.count) << shift;
    row.seen = present;
    if (plan.has_old()) {
      const GroupTable old = sequence.table(plan.old);
      const uint32_t id = old.mask_id(entry, row.member);
      const bool has_block = (old.flags(entry) >> row.member & 1) && id <= op.masks.count;
      row.seen &= has_block ? op.masks.word(id, row.query, 0, size) : 0;
    } else {
      row.seen &= first_bits(row.query + sequence.causal_lead() - start);
    }
    if (row.seen != 0 && op.mask.is_given()) {
      const Elements own =
          op.mask.row(sequence.sample, sequence.head, sequence.queries.row_of(row.query));
      row.seen &=
          pack_flags(static_cast<const uint8_t*>(own.data) + keys.row_of(keys.first), keys.count)
          << shift;
    }
    row.sees_all = row.seen == present;
    row.sees_some = row.seen != 0 && !bias_hides(sequence, row.query, keys);
    return row;
  }

  // Of the keys of a candidate, without a layout. All lanes take part.
  BS_DEVICE bool is_padding(const Job& job, const Sequence& sequence, uint32_t cross) const {
    const int size = plan.op.block_size(), width = plan.owns_keys() ? kGroupPositions : size;
    const int start = (plan.owns_keys() ? job.is.old_group : cross) * width, own = 2 * lane_index();
    return !any_lane(own < width && sequence.real_keys(start + own, 2) != 0);
  }

  // Past all ids if there is no room, which only a damaged table can cause.
  BS_DEVICE uint32_t new_mask_id(HeadTask task, const Job& job, uint32_t at, int member) const {
    const uint32_t number = plan.number(task);
    if (plan.has_old()) {
      const uint32_t place = count_global(&plan.counters[number].masks);
      return place < plan.mask_room ? 1 + number * plan.mask_room + place : kSpare;
    }
    if (plan.has_masks_by_keys() && at - job.diagonal.offset >= job.diagonal.count) {
      const uint32_t block =
          plan.owns_keys() ? job.is.old_group * plan.table.members + member : job.is.first + at;
      return plan.masks.count - (number * plan.op.keys.blocks + block);
    }
    const uint32_t place = plan.has_mask_for_each_entry() ? at : at - job.diagonal.offset;
    return 1 + (number * plan.jobs + job.is.group) * plan.mask_room + place * plan.table.members +
           member;
  }

  BS_DEVICE void write_mask(uint32_t id, const Row& row) const {
    if (!row.exists || id == kFullBlock || id > plan.masks.count) return;
    auto* bytes = const_cast<uint8_t*>(plan.masks.byte(id, row.query, 0));
    if (plan.masks.block_size == 64) return store_global(bytes, row.seen);
    BS_NO_UNROLL
    for (int n = 0; n < plan.masks.block_size / 8; ++n)
      store_global<uint8_t>(bytes + n, row.seen >> 8 * n);
  }

  // All lanes take part. The first ones each conclude for a member.
  BS_DEVICE void judge(HeadTask task, const Job& job, const Sequence& sequence, uint32_t at) const {
    const uint32_t entry = job.is.first + at;
    const uint32_t cross = plan.has_old() ? sequence.table(plan.old).cross(entry) : entry;
    Row rows[2] = {};
    uint64_t some = 0, all = 0;
    if (!(plan.drops_padding && is_padding(job, sequence, cross))) {
      BS_UNROLL
      for (int half = 0; half < 2; ++half) {
        rows[half] = look(job, sequence, entry, cross, 32 * half + lane_index());
        some |= uint64_t{ballot(rows[half].sees_some)} << 32 * half;
        all |= uint64_t{ballot(rows[half].sees_all)} << 32 * half;
      }
    }

    const int member = lane_index(), per_member = plan.op.queries.block_size;
    const bool is_member = member < plan.table.members;
    const uint64_t own = is_member ? first_bits(per_member) << member * per_member : 0;
    const bool has_block = some & own;
    uint32_t id = kFullBlock;
    if (has_block && (~all & own)) {
      id = plan.masks.bytes ? new_mask_id(task, job, at, member)
                            : sequence.table(plan.old).mask_id(entry, member);
    }
    const uint32_t flags = ballot(has_block) | ballot(id != kFullBlock) << 8;
    uint32_t* fields = plan.record(task, job.entries.offset + at);
    if (is_member) store_global(fields + 2 + member, id);
    if (member < 2) store_global(fields + member, member == 0 ? cross : flags);
    if (!plan.masks.bytes) return;
    BS_UNROLL
    for (const Row& row : rows) write_mask(shuffle(id, row.member & 31), row);
  }
};

}  // namespace

void judge_blocks(const Narrowing& plan, Grid tables, const Stream& stream) {
  constexpr int kTasksPerMultiprocessor = 16;
  const int64_t jobs = std::max<int64_t>(tables.samples * tables.heads * plan.jobs, 1);
  const int at_once = plan.may_drop() ? JudgingKernel::kWarps : JudgingKernel::kThreads;
  const int64_t useful = std::max<int64_t>(ceil_div(plan.crossed_axis().blocks, at_once), 1);
  const int parts = clamp(kTasksPerMultiprocessor * multiprocessors() / jobs, 1, useful);
  launch(JudgingKernel{plan, parts}, {tables.samples, tables.heads, int64_t{plan.jobs} * parts}, 0,
         stream);
}

}  // namespace blocksparse::cuda
