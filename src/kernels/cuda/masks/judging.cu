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

// Whether some elements of a bias all hide their keys.
BS_DEVICE bool is_all_hiding(Elements bias, int count) {
  const bool is_wide = bias.dtype == DType::kFloat32;
  const auto hides = [&](uint32_t word) {
    return is_wide ? is_hiding(word, bias.dtype)
                   : is_hiding(word << 16, bias.dtype) && is_hiding(word >> 16 << 16, bias.dtype);
  };
  const char *at = static_cast<const char*>(bias.data), *end = at + count * size_of(bias.dtype);
  BS_NO_UNROLL
  while (at < end) {
    if (end - at >= 16 && is_aligned(at)) {
      const uint4 x = load_global<uint4>(at);
      if (!(hides(x.x) && hides(x.y) && hides(x.z) && hides(x.w))) return false;
      at += 16;
    } else {
      const uint32_t bits =
          is_wide ? load_global<uint32_t>(at) : uint32_t{load_global<uint16_t>(at)} << 16;
      if (!is_hiding(bits, bias.dtype)) return false;
      at += size_of(bias.dtype);
    }
  }
  return true;
}

// A bit for each of `keys`, which lie in one block, at its place there: does the mask show it?
BS_DEVICE uint64_t shown_keys(const Sequence& sequence, int query_row, const Extent& keys) {
  const Attention& op = sequence.op();
  const auto* row =
      static_cast<const uint8_t*>(op.mask.row(sequence.sample, sequence.head, query_row).data);
  return pack_flags(row + keys.row_of(keys.first), keys.count) << keys.first % op.keys.block_size;
}

BS_DEVICE void write_word(const MaskBits& masks, uint32_t id, int query, uint64_t word) {
  auto* bytes = const_cast<uint8_t*>(masks.byte(id, query, 0));
  if (masks.block_size == 64) return store_global(bytes, word);
  BS_NO_UNROLL
  for (int n = 0; n < masks.block_size / 8; ++n) store_global<uint8_t>(bytes + n, word >> 8 * n);
}

// A thread block writes one of the common masks, and a thread the word of one query.
struct CommonMaskKernel {
  static constexpr int kThreads = kMostBlockSize, kResident = 8;

  Narrowing plan;

  BS_DEVICE void operator()(HeadTask task) const {
    const Attention& op = plan.op;
    const int size = op.block_size();
    const int64_t index = !op.is_packed() ? task.sample : first_sequence(op, [&](int64_t s) {
      return task.part < plan.first_common_mask(s + 1, op.k_side.bounds[s + 1]);
    });
    if (index == op.sequences || int(thread_index()) >= size) return;
    const Sequence sequence = plan.sequence_of(task, index);
    const Extent all = sequence.keys;
    const int64_t place = task.part - plan.first_common_mask(index, all.row_of(all.first));
    if (place < 0 || place > kMaxLength / size) return;
    const Extent keys = all.within((all.first / size + place) * size, size);
    if (keys.count == 0) return;
    write_word(plan.masks, 1 + plan.number(task) * plan.common_masks + task.part, thread_index(),
               shown_keys(sequence, 0, keys));
  }
};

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
    row.exists = true;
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
    if (row.seen != 0 && op.mask.is_given())
      row.seen &= shown_keys(sequence, sequence.queries.row_of(row.query), keys);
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
    const bool owns_all = plan.op.mask.is_given() && !plan.common_masks;
    const uint32_t place = owns_all ? at : at - job.diagonal.offset;
    return 1 + plan.table.heads * plan.common_masks +
           (number * plan.jobs + job.is.group) * plan.mask_room + place * plan.table.members +
           member;
  }

  BS_DEVICE uint32_t common_mask_id(HeadTask task, const Sequence& sequence, uint32_t block) const {
    const Extent keys = sequence.keys;
    return 1 + plan.number(task) * plan.common_masks +
           plan.first_common_mask(sequence.index, keys.row_of(keys.first)) + block -
           keys.first / plan.op.block_size();
  }

  BS_DEVICE void write_mask(uint32_t id, const Row& row) const {
    if (!row.exists || id == kFullBlock || id > plan.masks.count) return;
    write_word(plan.masks, id, row.query, row.seen);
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
    const bool is_cut = has_block && (~all & own);
    const bool is_common = plan.common_masks && at - job.diagonal.offset >= job.diagonal.count;
    if (is_cut && is_common) {
      id = common_mask_id(task, sequence,
                          plan.owns_keys() ? plan.line(sequence, job.is.old_group, member) : cross);
    } else if (is_cut) {
      id = plan.masks.bytes ? new_mask_id(task, job, at, member)
                            : sequence.table(plan.old).mask_id(entry, member);
    }
    const uint32_t flags = ballot(has_block) | ballot(id != kFullBlock) << 8;
    uint32_t* fields = plan.record(task, job.entries.offset + at);
    if (is_member) store_global(fields + 2 + member, id);
    if (member < 2) store_global(fields + member, member == 0 ? cross : flags);
    if (!plan.masks.bytes || is_common) return;
    BS_UNROLL
    for (const Row& row : rows) write_mask(shuffle(id, row.member & 31), row);
  }
};

}  // namespace

void write_common_masks(const Narrowing& plan, Grid tables, const Stream& stream) {
  launch(CommonMaskKernel{plan}, {tables.samples, tables.heads, plan.common_masks}, 0, stream);
}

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
