// What a thread block of the fused op gathers: the live blocks of its group, laid end to end.
#pragma once

#include "kernels/cuda/attention/walk/group.h"
#include "kernels/cuda/primitives/pipeline.h"

namespace blocksparse::cuda {

// The first bit of each field in Unit::flags.
constexpr int kLiveFlags = 8;      // for each member: it has the block
constexpr int kPartialFlags = 16;  // for each member: it may not see all of the unit
constexpr int kApartFlags = 24;    // for each warp: it shares no segment with the unit
constexpr int kMixedFlags = 28;    // for each warp: segments must be compared one by one

// With pages, Unit::row is the page, or this for one past the pool.
constexpr int kBadPage = -1;

template <Owner kOwner>
class Gather {
 public:
  // One of `splits` parts, which are about equal.
  BS_DEVICE Gather(const Sequence& sequence, const GroupTable& table, int group, int split,
                   int splits)
      : op_(sequence.op()),
        table_(table),
        group_(group),
        shift_(count_bits(axis().block_size - 1)) {
    const LineTable::Span span = table.span(group);
    if (!table.is_sound(span, axis().blocks)) return;
    // Only as far as the tensor reaches.
    const Extent extent = extent_of(sequence);
    uint32_t end = span.offset + span.count;
    first_entry_ = extent.first > 0 ? table.lower_bound(span, extent.first >> shift_) : span.offset;
    if (extent.end() < axis().length)
      end = table.lower_bound(span, (extent.end() + axis().block_size - 1) >> shift_);
    if (splits > 1 && end > first_entry_) {
      // In runs of 64 positions, which are whole blocks and fill whole steps.
      const uint32_t run = kGroupPositions >> shift_;
      const uint32_t each = ((end - first_entry_ - 1) / (run * splits) + 1) * run;
      first_entry_ += split * each;
      if (first_entry_ + each < end) end = first_entry_ + each;
    }
    units_ = end > first_entry_ ? ((end - first_entry_) << shift_) / kUnitRows : 0;
  }

  BS_DEVICE int units() const { return units_; }

  // `sequence` equals the one that this was made for.
  BS_DEVICE Unit unit(const Sequence& sequence, int n) const {
    if (n >= units_) return {};
    const int along = n * kUnitRows;
    const uint32_t entry = first_entry_ + (along >> shift_);
    const uint32_t cross = table_.cross(entry), of_members = table_.flags(entry) & 0xffff;
    if (cross >= static_cast<uint32_t>(axis().blocks)) return {};
    const int position = (cross << shift_) + (along & (axis().block_size - 1));
    uint32_t existing = kOwner == Owner::kKeys ? sequence.real_queries(position, kUnitRows)
                                               : sequence.real_keys(position, kUnitRows);
    int row = extent_of(sequence).row_of(position);
    if (sequence.is_paged && extent_of(sequence).contains(position)) {
      const int64_t page = sequence.key_place(position).sample;
      row = page < sequence.op().pages.count ? page : kBadPage;
      if (page >= 0 && row == kBadPage) existing = 0xff;
    }
    if (kOwner == Owner::kQueries && !(sequence.is_paged && row == kBadPage))
      existing &= wanted_keys(sequence, entry, position);
    if (existing == 0) return {};
    const uint32_t gaps = existing == 0xff ? 0 : 0xff << kPartialFlags;
    return {row, existing | of_members << kLiveFlags | gaps, position, entry};
  }

 private:
  // 0 times NaN is NaN, so a hidden key must not be copied where it may hold anything: in a block
  // that only absent queries have, or past the last query, as the unwritten end of a cache does.
  BS_DEVICE uint32_t wanted_keys(const Sequence& sequence, uint32_t entry, int position) const {
    const Extent queries = sequence.queries;
    const bool is_late = position + kUnitRows > sequence.first_late_key();
    if (!is_late && queries.covers(0, op_.queries.length)) return 0xff;
    uint32_t seen = 0;
    BS_NO_UNROLL
    for (int member = table_.members - 1; member >= 0 && seen != 0xff; --member) {
      const int start = start_of_line(table_.line(group_, member), op_.block_size());
      if (!(table_.flags(entry) >> member & 1) || !queries.overlaps(start, op_.block_size()))
        continue;
      const uint32_t id = table_.mask_id(entry, member);
      if (!is_late || id == kFullBlock || id > op_.masks.count) return 0xff;
      const Extent own = queries.within(start, op_.block_size());
      BS_NO_UNROLL
      for (int query = own.end() - 1; query >= own.first && seen != 0xff; --query)
        seen |= *op_.masks.byte(id, query, position);
    }
    return seen;
  }

  BS_DEVICE const Axis& axis() const { return kOwner == Owner::kKeys ? op_.queries : op_.keys; }
  static BS_DEVICE Extent extent_of(const Sequence& sequence) {
    return kOwner == Owner::kKeys ? sequence.queries : sequence.keys;
  }

  const Attention& op_;
  GroupTable table_;
  int group_, shift_;
  uint32_t first_entry_ = 0;
  int units_ = 0;
};

}  // namespace blocksparse::cuda
