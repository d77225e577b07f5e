// What one warp sees of a gathered tile.
//
// A warp has 16 of the group's positions, and works only on the units of 8 gathered positions that
// are live for those. It lists them in order, and computes [16, 8 * units] of scores.
#pragma once

#include "kernels/cuda/fragment.h"
#include "kernels/cuda/group.h"

namespace blocksparse::cuda {

struct KeepAll {
  BS_DEVICE bool operator()(const Slot&) const { return true; }
};

// This lane's two rows of its warp's 16.
struct LaneSlots {
  Slot at[2];
  uint32_t members;  // a bit for each that has a position in the warp

  // A slot for which keep(slot) is false counts as absent.
  template <class Keep = KeepAll>
  BS_DEVICE explicit LaneSlots(const Group& group, Keep keep = {}) : members(0) {
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int first = 16 * warp_index() + 8 * half;
      at[half] = group.at(first + lane_row());
      at[half].exists = at[half].exists && keep(at[half]);
      const int member = group.heads ? 0 : (group.first_slot + first) >> group.shift;
      if (ballot(at[half].exists)) members |= 1u << member;
    }
  }
};

// A lane's score i of unit n is in its row i / 2, and has bit 4 n + i of a mask.
template <int kWidth, bool kOwnsKeys>
class View {
 public:
  static constexpr int kUnits = kWidth / 8;

  // `head` is that of the queries, before any slot's step.
  BS_DEVICE View(const Attention& op, int64_t sample, int64_t head, const LaneSlots& own,
                 const Gather& gather, int first)
      : op_(op), sample_(sample), head_(head), own_(own), gather_(gather), first_(first) {
    const Unit unit = gather.at(first + 8 * (lane_index() % kUnits));
    const uint32_t flags = unit.existing ? gather.table.flags(unit.entry) : 0;
    const bool is_live = flags & own.members;
    const bool is_full = unit.existing == 0xff && (flags & own.members * 0x101) == own.members;
    const uint32_t live = ballot(is_live) & ((1u << kUnits) - 1);
    const bool has_partial = ballot(is_live && !is_full);
    units_ = count_bits(live);
    if (live & (live + 1)) list(live);
    is_full_ = !has_partial && units_ % 2 == 0 && !op.q_segments;
    if (is_full_) return;
    visible_ = find_visible();
    if (!ballot(visible_ != 0)) units_ = 0;
  }

  BS_DEVICE int units() const { return units_; }
  // The tensor cores take units in pairs. An odd one out is repeated, with weights of 0.
  BS_DEVICE int tile_row(int n) const {
    return 8 * (order_ >> 4 * (n < units_ ? n : units_ - 1) & 7);
  }

  // Calls visit(n, i) for each of this lane's scores.
  template <class Visit>
  BS_DEVICE void for_each(Visit visit) const {
    BS_UNROLL
    for (int n = 0; n < kUnits; n += 2) {
      if (n >= units_) break;
      BS_UNROLL
      for (int i = 0; i < 8; ++i) visit(n + i / 4, i % 4);
    }
  }

  BS_DEVICE void hide(Sums<kWidth>& x, float hidden) const {
    if (is_full_) return;
    for_each([&](int n, int i) { x.at[n][i] = visible_ >> (4 * n + i) & 1 ? x.at[n][i] : hidden; });
  }

  // Calls visit(n, i, score) for the dot products.
  template <class Visit>
  BS_DEVICE void for_each_score(const Sums<kWidth>& dots, float scale, Visit visit) const {
    if (op_.softcap == 0 && !op_.alibi_slopes) {
      const float factor = ScoreRule{scale, 0, 0}.plain_factor();
      return for_each([&](int n, int i) { visit(n, i, Score<float>{dots.at[n][i] * factor, 1}); });
    }
    const ScoreRule rules[] = {op_.score_rule(head_ + own_.at[0].head_step),
                               op_.score_rule(head_ + own_.at[1].head_step)};
    int position = 0;
    for_each([&](int n, int i) {
      if (i == 0) position = gather_.position(first_ + tile_row(n)) + lane_column();
      const float distance = own_.at[i / 2].position - position - i % 2;
      visit(n, i, rules[i / 2](dots.at[n][i], distance, [](float x) { return fast_exp2(x); }));
    });
  }

  // The weights that dropout keeps, and their factor.
  struct Kept {
    uint32_t mask;
    float factor;

    BS_DEVICE float operator()(int n, int i) const { return mask >> (4 * n + i) & 1 ? factor : 0; }
  };

  BS_DEVICE Kept kept() const {
    Kept kept{};
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Dropout dropout = op_.dropout(sample_, head_ + own_.at[half].head_step);
      const uint32_t position = own_.at[half].position;
      const uint32_t own = kOwnsKeys ? dropout.of_key(position) : dropout.of_query(position);
      BS_NO_UNROLL
      for (int at = 0; at < 2 * units_; ++at) {
        const uint32_t other = gather_.position(first_ + tile_row(at / 2)) + lane_column() + at % 2;
        const uint32_t hashes = own + (kOwnsKeys ? dropout.of_query(other) : dropout.of_key(other));
        kept.mask |= uint32_t{dropout.factor<float>(hashes) != 0}
                     << (at / 2 * 4 + 2 * half + at % 2);
      }
      kept.factor = dropout.kept_factor;
    }
    return kept;
  }

 private:
  BS_DEVICE void list(uint32_t live) {
    order_ = 0;
    BS_UNROLL
    for (int unit = kUnits - 1; unit >= 0; --unit)
      order_ = live >> unit & 1 ? order_ << 4 | unit : order_;
  }

  // Whether an own position and a gathered one see each other, in a live block.
  BS_DEVICE bool sees(const Slot& own, int position, uint32_t mask_id) const {
    const int row = position - gather_.extent.first;
    const int i = kOwnsKeys ? position : own.position, j = kOwnsKeys ? own.position : position;
    if (op_.q_segments &&
        op_.query_segment(sample_, kOwnsKeys ? row : own.row) != op_.key_segment(sample_, j)) {
      return false;
    }
    return op_.masks.word(mask_id, i, j & ~7, 8) >> (j & 7) & 1;
  }

  BS_DEVICE uint32_t find_visible() const {
    uint32_t visible = 0;
    BS_NO_UNROLL
    for (int n = 0; n < units_; ++n) {
      const Unit unit = gather_.at(first_ + tile_row(n));
      BS_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Slot& own = own_.at[i / 2];
        const int column = lane_column() + i % 2;
        if (!own.exists || !(unit.existing >> column & 1)) continue;
        const uint32_t mask_id = gather_.table.mask_id(unit.entry, own.member);
        if (mask_id == kSpare || mask_id > op_.masks.count) continue;  // the member lacks the block
        visible |= uint32_t{sees(own, unit.position + column, mask_id)} << (4 * n + i);
      }
    }
    return visible;
  }

  const Attention& op_;
  int64_t sample_, head_;
  const LaneSlots& own_;
  const Gather& gather_;
  int first_, units_;
  uint32_t order_ = 0x76543210;  // the live units, four bits each
  uint32_t visible_ = 0;
  bool is_full_;
};

}  // namespace blocksparse::cuda
