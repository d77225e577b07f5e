// Walks along a row of the layout for the fused op, a panel of scores at a time.
#pragma once

#include "kernels/common/sequence.h"
#include "kernels/cpu/microkernels.h"
#include "kernels/cpu/tile_plan.h"

namespace blocksparse::cpu {

// The queries of one head that lie in one block of the layout.
struct QueryTile {
  Sequence sequence;
  Extent run;  // may be empty
  GroupTable table;
  LineTable::Span entries;  // as far as the keys reach

  QueryTile(const Sequence& sequence, const TilePlan& plan, int64_t number);

  // In proportion to its time, roughly.
  int64_t cost() const { return entries.count + 1; }
  int row(int r) const { return sequence.queries.row_of(run.first + r); }

  Patch patch(const Dense& dense) const {
    const Rows rows = sequence.query_rows(dense);
    return {rows.at(row(0)), rows.stride(), run.count, rows.size};
  }

  template <class Visit>
  void for_each_block(Visit visit) const {
    for (int64_t n = 0; n < entries.count; ++n) visit(table.cross(entries.offset + n));
  }
};

constexpr int kPanelScores = 64 * 64;  // 16 KB, which leaves room in the L1 cache for the operands
constexpr int kPanelKeys = 256;

class RowWalk {
 public:
  // A panel's blocks lie less than `reach` apart.
  RowWalk(const Attention& op, const QueryTile& tile, int lanes, int64_t reach);
  RowWalk(const RowWalk&) = delete;

  // Moves to the next blocks that have a visible position. False if there are none.
  bool advance();

  const ScorePanel& panel() const { return panel_; }
  uint32_t key_block(int n) const { return blocks_[n].first_key >> shift_; }

 private:
  enum class Sight { kNone, kSome, kAll };

  Sight find_visible(int key, uint32_t mask_id, uint32_t* words) const;

  const Attention& op_;
  const QueryTile& tile_;
  int64_t reach_, next_, end_;
  int shift_, capacity_;
  ScorePanel panel_;
  ScorePanel::Block blocks_[kPanelKeys / 8];
  uint32_t words_[kPanelScores / 8];
};

}  // namespace blocksparse::cpu
